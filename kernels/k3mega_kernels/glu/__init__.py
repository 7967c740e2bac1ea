"""SiTU-GLU, and SwiGLU as its uncapped case."""
