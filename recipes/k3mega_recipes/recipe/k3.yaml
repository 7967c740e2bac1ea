# @package _global_
# Kimi K3 at full size, on 2,048 H100s, with one AttnRes block to a stage. Moonshot has not published its batch, rate,
# token count or layout: the first three are Kimi K2's, and the layouts the planner's fastest with whole blocks.
defaults:
  - override /model: k3
  - override /curriculum: k3

name: k3
precision: fp8
optim:
  lr: 2e-4
parallel:
  tp: 8
  pp: 8
  ep: 128
  dp: 32
  recompute: full
  phases:
    ctx_8k: {micro_batch_size: 2}
    ctx_64k: {cp: 4, dp: 8}
    ctx_256k: {cp: 8, dp: 4}
    ctx_1m: {cp: 32, dp: 1, keep_fp8_weights: false}
run:
  needs_dir: true
checkpoint:
  every: 0
  every_minutes: 30
eval:
  tokens: 8388608
