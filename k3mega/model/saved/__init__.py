"""What becomes of the tensors that forward saves for backward: each is kept, made again, quantised or offloaded."""
