"""Rows in FP8, to send or to keep: E4M3 values, and then an fp32 scale for each 128 of them, as bytes."""
