"""Benchmarks beside peer implementations."""
