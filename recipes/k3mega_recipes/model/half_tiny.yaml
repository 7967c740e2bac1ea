# `tiny` at half the width, for sweeps of many runs on a laptop.
defaults:
  - tiny
  - _self_

hidden_size: 64
dense_width: 128
kda: {heads: 2}
mla: {heads: 2, q_rank: 32}
moe: {expert_width: 32, latent_size: 32}
