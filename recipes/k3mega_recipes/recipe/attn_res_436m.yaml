# @package _global_
# One size of the Attention Residuals scaling study, on two nodes. The rate is from its Table 2, and the layouts ours.
# `model.attn_res_block=null` is the study's baseline.
defaults:
  - override /model: attn_res_436m
  - override /curriculum: attn_res_436m

name: attn_res_436m
optim:
  lr: 2.20e-3
parallel:
  ep: 8
  dp: 16
  phases:
    ctx_8k: {micro_batch_size: 2}
    ctx_64k: {cp: 4, dp: 4}
    ctx_1m: {cp: 16, dp: 1, recompute: full}
run:
  needs_dir: true
train:
  hang_factor: 3
checkpoint:
  every: 0
  every_minutes: 30
eval:
  tokens: 8388608
