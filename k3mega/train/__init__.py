"""The training loop, one step, and callbacks."""
