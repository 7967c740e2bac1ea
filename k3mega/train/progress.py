"""How far a run has come. With the tensors, it is all that a checkpoint holds. It does not import torch."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    optimiser: str
    tokenizer: dict[str, Any] | None
    step: int = 0
    updates: int = 0
    """Steps that were not skipped."""
    tokens: int = 0
    data: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
