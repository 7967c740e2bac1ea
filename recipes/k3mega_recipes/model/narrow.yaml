# As narrow as a whole K3 gets: two KDA layers and one MLA layer, experts, and two AttnRes blocks.
vocab_size: 272
hidden_size: 32
layers: 3
attn_res_block: 2
dense_width: 64
kda: {heads: 2, head_dim: 16}
mla: {heads: 2, q_rank: 16, kv_rank: 16, key_dim: 8, shared_key_dim: 8, value_dim: 16}
moe: {experts: 4, top_k: 2, expert_width: 16, shared_experts: 1, latent_size: 16}
