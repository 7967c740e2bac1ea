# @package _global_
# Kimi Linear 48B, on four nodes. The rate and its schedule are from the paper (arXiv 2510.26692), which trains at 4K
# on batches of 32M tokens. This takes K3's lengths, and batches of 8M. The layouts are the planner's.
defaults:
  - override /model: kimi_linear_48b
  - override /curriculum: k3_48b

name: kimi_linear_48b
precision: fp8
optim:
  lr: 1.1e-3
  schedule: wsd
parallel:
  tp: 2
  pp: 4
  ep: 8
  dp: 4
  recompute: selective
  phases:
    ctx_8k: {micro_batch_size: 2}
    ctx_64k: {pp: 2, dp: 8, recompute: full}
    ctx_1m: {tp: 4, pp: 1, cp: 8, ep: 16, dp: 1, recompute: full}
run:
  needs_dir: true
train:
  hang_factor: 3
checkpoint:
  every: 0
  every_minutes: 30
eval:
  tokens: 8388608
