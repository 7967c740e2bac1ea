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
  pp: 2
  ep: 8
  dp: 16
  recompute: full
  phases:
    ctx_64k: {tp: 4, dp: 4}
    ctx_1m: {tp: 4, pp: 1, cp: 8, ep: 16, dp: 1}
run:
  needs_dir: true
checkpoint:
  every: 0
  every_minutes: 30
eval:
  tokens: 8388608
