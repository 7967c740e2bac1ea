# What `k3mega bench step` times: a Kimi Linear, so that transformers can run the same weights.
defaults:
  - kimi_linear_48b
  - _self_

vocab_size: 272
hidden_size: 256
layers: 13
dense_width: 1024
kda: {heads: 4, head_dim: 64}
mla: {heads: 4, kv_rank: 64, key_dim: 64, shared_key_dim: 32, value_dim: 64}
moe: {experts: 16, top_k: 4, expert_width: 128, shared_experts: 2, balancing: none}
