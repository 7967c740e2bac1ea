# DeepSeek's balance loss on each sequence, in place of Quantile Balancing.
model:
  moe: {balancing: aux_loss}
