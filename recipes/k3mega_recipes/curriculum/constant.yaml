# One phase: the same length and batch from start to end.
seq_len: 256
batch_tokens: 2048
tokens: 921600
