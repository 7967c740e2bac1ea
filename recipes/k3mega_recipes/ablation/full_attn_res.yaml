# Every sublayer's output is a source of its own, in place of a sum for each block.
model:
  attn_res_block: 1
  attn_res_full: true
