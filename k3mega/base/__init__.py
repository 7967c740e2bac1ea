"""Errors, files and messages, which every other package needs. It does not import torch."""
