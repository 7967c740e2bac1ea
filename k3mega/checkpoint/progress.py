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
    """That the batches had room for."""
    pads: int = 0
    """That room less their tokens. Episodes may take more than it, and so make this negative."""
    data: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    recent: dict[str, list[list[float]]] = field(default_factory=dict)
    """For the current phase, the last steps' losses and gradient norms."""
    quantise: list[str] = field(default_factory=list)
    """The lossy options that the run began with."""
    source: str | None = None
    """The name of the user's own source, whose state `data` then is."""
    objective: str | None = None
    """The name of the user's own objective."""
    settings: dict[str, Any] | None = None
    """Of the start that wrote the checkpoint."""
    seen_before: list[dict[str, Any]] = field(default_factory=list)
    """The text behind the initial weights, and that of a branch's parent whose places it did not take."""
    tuning: dict[str, Any] = field(default_factory=dict)
    """A `TuningRecord`."""
    chat: dict[str, Any] | None = None
    """A `ChatRecord`, if this run or one before it has trained on conversations."""
