# @package _global_
# From random weights, through toy chats that are mostly wrong, to a model that reverses digits: minutes on two cores.
defaults:
  - override /model: half_tiny

name: tiny_rl
method: rl
model:
  vocab_size: 304  # the warm start's tokenizer has a token for each tag
chat:
  thinking_effort: null
optim:
  lr: 1e-3
  warmup: 0
  weight_decay: 0
  final_lr_ratio: 0.3
env:
  max_tokens: 64
rl:
  warm_start_tokens: 1228800
  steps: 30
  tasks: 8
  samples: 8
curriculum:
  seq_len: 512
  batch_tokens: 2048
eval:
  every: 10
logging:
  every: 5
