# @package _global_
# Kimi K3 at full size. Moonshot has not published its batch, rate or token count; these are Kimi K2's.
defaults:
  - override /model: k3
  - override /curriculum: k3

name: k3
optim:
  lr: 2e-4
parallel:
  tp: 8
  pp: 8
  ep: 128
  dp: 32
  recompute: full
  # Every phase has 2,048 ranks.
  phases:
    ctx_64k: {cp: 2, dp: 16}
    ctx_256k: {cp: 8, dp: 4}
    ctx_1m: {cp: 32, dp: 1}
checkpoint:
  every: 0
  every_minutes: 30
eval:
  tokens: 8388608
