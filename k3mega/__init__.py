"""Pre-training for the Kimi K3 architecture. The command line is the public interface."""
