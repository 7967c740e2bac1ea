# Ordinary residuals in place of Attention Residuals.
model:
  attn_res_block: null
