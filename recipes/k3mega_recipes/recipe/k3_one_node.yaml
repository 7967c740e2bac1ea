# @package _global_
# A K3 for eight H100s, in bf16: its experts are too small for FP8 to pay. The rate lies between those of the
# Attention Residuals study's largest model and of Kimi Linear 48B. The layouts are the planner's.
defaults:
  - override /model: k3_one_node
  - override /curriculum: k3_one_node

name: k3_one_node
optim:
  lr: 1.8e-3
parallel:
  ep: 8
  dp: 8
  recompute: [kda, keys, experts]
  pair_passes: false  # a second micro-batch would not fit
  phases:
    ctx_8k: {micro_batch_size: 4}
    ctx_64k: {tp: 2, dp: 4}
    ctx_1m: {tp: 8, dp: 1, recompute: full, tp_overlap: false}  # its buffers would take 36 GiB
train:
  hang_factor: 3
checkpoint:
  every: 0
  every_minutes: 30
eval:
  tokens: 8388608
