# @package _global_
# Kimi K3 at full size. Moonshot has not published its batch, rate or token count; these are Kimi K2's.
defaults:
  - override /model: k3

name: k3
optim:
  lr: 2e-4
parallel:
  tp: 8
  pp: 8
  ep: 128
  dp: 32
  recompute: full
curriculum:
  seq_len: 8192
  batch_tokens: 67108864
  tokens: 15500000000000
eval:
  tokens: 8388608
