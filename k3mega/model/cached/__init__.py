"""What the training modules need to decode: the hybrid cache, and KDA and MLA on it."""
