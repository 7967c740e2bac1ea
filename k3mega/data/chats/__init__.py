"""Conversations as training data: rendered once, stored beside their loss weights, and packed whole."""
