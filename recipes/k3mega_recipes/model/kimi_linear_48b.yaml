# Kimi Linear, from config.json of moonshotai/Kimi-Linear-48B-A3B-Instruct: K3 with its newer mechanisms off.
vocab_size: 163840
hidden_size: 2304
layers: 27
attn_res_block: null
dense_width: 9216
kda: {heads: 32, head_dim: 128, gate_lower_bound: null, full_rank_gate: false}
mla: {heads: 32, q_rank: null, kv_rank: 512, key_dim: 128, shared_key_dim: 64, value_dim: 128, output_gate: false}
moe:
  experts: 256
  top_k: 8
  expert_width: 1024
  shared_experts: 1
  latent_size: null
  latent_norm: false
  routed_scale: 2.446
  balancing: sign_bias
activation: {gate_cap: null, up_cap: null}
