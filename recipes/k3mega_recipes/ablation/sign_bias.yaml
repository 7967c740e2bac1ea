# DeepSeek-V3's fixed steps of the router's bias, in place of Quantile Balancing.
model:
  moe: {balancing: sign_bias}
