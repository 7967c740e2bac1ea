"""Decoding's two kernels. They read and write a pool of cache blocks in place, and have no backward."""
