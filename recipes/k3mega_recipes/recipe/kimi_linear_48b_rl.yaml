# @package _global_
# RL on Kimi Linear 48B with LoRA, on one node of H100s. Give it init.from= and an env=. For an environment with tools,
# first fine-tune it with chat.format=k3.
defaults:
  - kimi_linear_48b_sft
  - _self_

name: kimi_linear_48b_rl
method: rl
optim:
  lr: 1e-5
  warmup: 0
  final_lr_ratio: 1
data:
  epochs: null
rl:
  steps: 500
  tasks: 32
  samples: 8
  finish_share: 0.75
eval:
  every: 25
