"""`k3mega compare`. It does not import torch."""
