# The first phase is the study's whole run, from its Table 2. The long ones are ours, and add 3% to it.
phases:
  ctx_8k: {seq_len: 8192, batch_tokens: 3538944, tokens: 119000000000}
  ctx_64k: {seq_len: 65536, batch_tokens: 2097152, tokens: 2380000000, long_share: 0.3}
  ctx_1m: {seq_len: 1048576, batch_tokens: 2097152, tokens: 1190000000, long_share: 0.6}
