"""What a configuration needs. It does not import torch."""
