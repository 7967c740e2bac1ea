# K3's three lengths, one sequence to a step.
phases:
  ctx_8k: {seq_len: 8192, batch_tokens: 8192, tokens: 491520}
  ctx_64k: {seq_len: 65536, batch_tokens: 65536, tokens: 393216}
  ctx_1m: {seq_len: 1048576, batch_tokens: 1048576, tokens: 2097152}
