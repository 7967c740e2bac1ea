"""Typed settings and every check on them. It does not import torch."""
