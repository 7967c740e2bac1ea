"""Hugging Face folders in Moonshot's format."""
