# MLA in every layer, and so nothing that tells positions apart but the causal mask.
model:
  kda_per_mla: 0
  mla_layers: null
