"""From files as they were downloaded to documents: find them, decide how to read each, and stream their records."""
