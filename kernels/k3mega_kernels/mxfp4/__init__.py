"""MXFP4, in which the released K3 stores its routed experts."""
