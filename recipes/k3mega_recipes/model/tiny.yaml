# Three KDA layers and one MLA layer, in two AttnRes blocks. The vocabulary is 257 byte tokens, padded.
vocab_size: 272
hidden_size: 128
layers: 4
attn_res_block: 2
dense_width: 256
kda: {heads: 4, head_dim: 32}
mla: {heads: 4, q_rank: 64, kv_rank: 32, key_dim: 16, shared_key_dim: 16, value_dim: 32}
moe: {experts: 8, top_k: 2, expert_width: 64, shared_experts: 2, latent_size: 64}
