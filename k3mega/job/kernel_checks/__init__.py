"""Holds the kernels that this machine would train with to their plain references, gradients too.

Kernels are tuned by shape, and a miscompiled variant may show at one shape only. So each runs at training's own size,
while only a few of its rows get a gradient and go through the reference.
"""
