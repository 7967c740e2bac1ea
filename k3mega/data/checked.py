"""What it takes a whole pass over a corpus to know. A run keeps it, so that only its first start pays."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from k3mega.base.files import replacing

Arrays = dict[str, np.ndarray]
_VERSION = 1


@dataclass(frozen=True)
class CheckedFacts:
    folder: Path
    may_write: bool

    def recall(self, name: str, work_out: Callable[[], Arrays]) -> Arrays:
        """`name` must change whenever the answer could. A file that is lost or damaged only costs the time again."""
        path = self.folder / f"{name}.v{_VERSION}.npz"
        with suppress(OSError, ValueError, EOFError, BadZipFile, NotImplementedError), np.load(path) as stored:
            return dict(stored)
        arrays = work_out()
        if self.may_write:
            with suppress(PermissionError):  # another user's run can still be evaluated
                self.folder.mkdir(parents=True, exist_ok=True)
                with replacing(path) as file:
                    np.savez(file, **arrays)  # type: ignore[arg-type]
        return arrays
