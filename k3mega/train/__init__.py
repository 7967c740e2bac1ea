"""The training loop and its callbacks, and all that writes to a run's folder: sweeps, evaluations and MLflow."""
