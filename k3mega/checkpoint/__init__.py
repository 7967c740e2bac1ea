"""Saving and loading, in any layout."""
