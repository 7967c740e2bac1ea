# @package _global_
# A whole K3 in miniature, on bytes. It trains in a few minutes on two CPU cores.
defaults:
  - override /model: tiny

name: tiny
optim:
  lr: 6e-3
  warmup: 0.03
data:
  # A batch is far shorter than a source file, so shuffle pieces of files.
  max_document_tokens: 1024
  validation_fraction: 0.1
