"""Sums of chosen rows: how tokens are copied to their experts, and how the results come together."""
