# MLA in every layer, with rotary positions on the shared key channels, as in DeepSeek-V3.
model:
  kda_per_mla: 0
  mla_layers: null
  mla: {rope_base: 10000}
