"""The softmax of a chunk of logits, turned into its own gradient where it lies."""
