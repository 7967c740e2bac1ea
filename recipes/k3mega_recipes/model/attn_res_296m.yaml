# Table 2 of Attention Residuals (arXiv 2603.15031) gives the layers, heads and two widths. It does not give the
# dense width, which we take as four times the hidden size. The rest is Kimi Linear's, with about eight blocks.
defaults:
  - kimi_linear_48b
  - _self_

hidden_size: 1024
layers: 14
attn_res_block: 2
dense_width: 4096
kda: {heads: 14}
mla: {heads: 14}
moe: {expert_width: 464}
