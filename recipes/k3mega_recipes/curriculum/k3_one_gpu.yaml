# Our choice: 5B tokens, shared between K3's lengths about as in `k3`.
phases:
  ctx_8k: {seq_len: 8192, batch_tokens: 524288, tokens: 4800000000}
  ctx_64k: {seq_len: 65536, batch_tokens: 524288, tokens: 150000000, long_share: 0.3}
  ctx_1m: {seq_len: 1048576, batch_tokens: 1048576, tokens: 50000000, long_share: 0.6}
