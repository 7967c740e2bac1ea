# @package _global_
# The whole curriculum on two CPU cores: real steps at 8K, 64K and 1M tokens a sequence.
defaults:
  - override /model: narrow
  - override /curriculum: tiny_1m

name: tiny_1m
optim:
  lr: 1e-2
  schedule: wsd
  decay: 0.7  # the 1M phase
parallel:
  phases:
    ctx_64k: {cp: 2}
    ctx_1m: {cp: 2, recompute: full}
data:
  # Softmax attention over one unbroken million tokens would take a CPU hours.
  max_document_tokens: 2048
  validation_fraction: 0.1
eval:
  tokens: 1048576  # the same text in every phase
  retrieval_lengths: [2048]
logging:
  every: 1
