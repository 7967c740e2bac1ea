"""Trains the Kimi K3 architecture. The command line and `k3mega.api` are public, and no other module is."""
