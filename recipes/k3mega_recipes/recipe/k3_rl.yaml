# @package _global_
# RL on every weight of Kimi K3, with episodes of up to 64K tokens, in the layout of `k3_sft` on 1,024 H100s. Give it
# init.from= and an env=. Moonshot has published none of these values: they are ours.
defaults:
  - k3_sft
  - _self_

name: k3_rl
method: rl
optim:
  lr: 1e-6
  warmup: 0
  final_lr_ratio: 1
data:
  epochs: null
env:
  max_turns: 2000
  on_overflow: compact
rl:
  steps: 500
  tasks: 64  # half of them, at full length, are one curriculum.batch_tokens
  samples: 8
  finish_share: 0.5
eval:
  every: 25
