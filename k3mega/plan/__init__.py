"""What a configuration needs, worked out without torch."""
