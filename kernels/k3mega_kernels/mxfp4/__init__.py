"""MXFP4, in which the released K3 stores its routed experts, and MXFP8, in which they take their inputs."""

GROUP = 32
"""Values of a row that share a scale."""
PACKED, SCALE = "_packed", "_scale"
"""A weight in MXFP4 is two tensors, whose names end in these."""
VALUES_AT_ONCE = 1 << 27
"""Of the weights that are unpacked or rounded for one grouped product."""
