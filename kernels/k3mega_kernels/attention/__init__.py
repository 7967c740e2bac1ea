"""Causal softmax attention over packed documents."""
