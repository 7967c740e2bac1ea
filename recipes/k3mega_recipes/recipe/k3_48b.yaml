# @package _global_
# A K3 of Kimi Linear's size, on four nodes. The rate is Kimi Linear 48B's, and the layouts are the planner's.
defaults:
  - override /model: k3_48b
  - override /curriculum: k3_48b

name: k3_48b
precision: fp8
quantise: [dispatch]
optim:
  lr: 1.1e-3
parallel:
  ep: 32
  dp: 32
  recompute: [kda, keys, experts]
  offload: [optimiser]
  keep_fp8_weights: false
  phases:
    ctx_64k: {tp: 2, cp: 4, ep: 16, dp: 4}
    ctx_1m: {tp: 2, cp: 16, dp: 1, offload: [attention, kda, ffn, experts, optimiser], pair_passes: false}
run:
  needs_dir: true
train:
  hang_factor: 3
checkpoint:
  every: 0
  every_minutes: 30
eval:
  tokens: 8388608
