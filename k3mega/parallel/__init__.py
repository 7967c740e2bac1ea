"""Process groups and what travels between ranks. It knows tensors, not K3's modules."""
