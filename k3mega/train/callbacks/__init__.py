"""What happens around a step: validation, metrics, progress and checkpoints."""
