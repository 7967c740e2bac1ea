"""Lets megatron-core, which assumes CUDA, run on CPU over gloo.

It is installed by an explicit call and only without a GPU. Each patch has a test that fails once
megatron-core runs without it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from k3mega.runtime.cpu_shim.patches import PATCHES

_DYNAMO_OFF = "TORCHDYNAMO_DISABLE"


@contextmanager
def leaving_functions_uncompiled() -> Iterator[None]:
    """Makes `@torch.compile` return each function as it is. Otherwise its first use imports Inductor, for 0.5 s."""
    was_set = _DYNAMO_OFF in os.environ
    os.environ.setdefault(_DYNAMO_OFF, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_DYNAMO_OFF]


def install() -> None:
    """Applies every patch, for the rest of the process."""
    for patch in PATCHES:
        for owner, name, replacement in patch():
            setattr(owner, name, replacement)
