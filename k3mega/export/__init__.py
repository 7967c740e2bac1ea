"""Writes a model as a Hugging Face folder."""
