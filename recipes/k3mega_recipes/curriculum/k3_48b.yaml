# The 1.4T tokens of Kimi Linear 48B, in the 8M-token batches of its AttnRes run. The lengths are K3's, and the shares ours.
phases:
  ctx_8k: {seq_len: 8192, batch_tokens: 8388608, tokens: 1350000000000}
  ctx_64k: {seq_len: 65536, batch_tokens: 8388608, tokens: 40000000000, long_share: 0.3}
  ctx_1m: {seq_len: 1048576, batch_tokens: 8388608, tokens: 10000000000, long_share: 0.6}
