# Table 2 of Attention Residuals (arXiv 2603.15031) gives the layers, heads and two widths. It does not give the
# dense width, which we take as four times the hidden size. The rest is Kimi Linear's, with about eight blocks.
defaults:
  - kimi_linear_48b
  - _self_

hidden_size: 1264
layers: 17
attn_res_block: 2
dense_width: 5056
kda: {heads: 17}
mla: {heads: 17}
moe: {expert_width: 560}
