"""Conversations to token ids and back. It does not import torch."""
