# Kimi K3, from config.json of moonshotai/Kimi-K3: 2.8T parameters, 104B active.
vocab_size: 163840
hidden_size: 7168
layers: 93
attn_res_block: 12
dense_width: 33792
kda: {heads: 96, head_dim: 128}
mla: {heads: 96, q_rank: 1536, kv_rank: 512, key_dim: 128, shared_key_dim: 64, value_dim: 128}
moe: {experts: 896, top_k: 16, expert_width: 3072, shared_experts: 2, latent_size: 3584}
# The report trains with one MTP layer, which the release leaves out.
mtp: {enabled: true}
