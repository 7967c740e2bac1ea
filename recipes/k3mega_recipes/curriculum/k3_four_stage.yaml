# The K3 report's four stages: `k3`, with the cooldown shared between 256K and 1M.
phases:
  ctx_8k: {seq_len: 8192, batch_tokens: 67108864, tokens: 15000000000000, ramp_from: 8388608, ramp: 0.01}
  ctx_64k: {seq_len: 65536, batch_tokens: 67108864, tokens: 400000000000, long_share: 0.3}
  ctx_256k: {seq_len: 262144, batch_tokens: 67108864, tokens: 60000000000, long_share: 0.6}
  ctx_1m: {seq_len: 1048576, batch_tokens: 67108864, tokens: 40000000000, long_share: 0.6}
