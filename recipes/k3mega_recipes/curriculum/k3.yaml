# 8K, 64K, then 1M in the cooldown. Moonshot has published the lengths, and that the long phases are a small share.
# The batch and the total of 15.5T tokens are Kimi K2's; the shares and the ramp are our choice.
phases:
  ctx_8k: {seq_len: 8192, batch_tokens: 67108864, tokens: 15000000000000, ramp_from: 8388608, ramp: 0.01}
  ctx_64k: {seq_len: 65536, batch_tokens: 67108864, tokens: 400000000000, long_share: 0.3}
  ctx_1m: {seq_len: 1048576, batch_tokens: 67108864, tokens: 100000000000, long_share: 0.6}
