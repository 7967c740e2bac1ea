"""Hydra configuration groups for k3mega."""
