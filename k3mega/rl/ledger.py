"""The file that `k3mega rollout` writes, and a ledger of the episodes that have run.

A group's lines go to the file first, and then its entry to the ledger, with the file's length. So a second start can
cut off whatever the ledger does not know, and run those episodes again.
"""

import fcntl
import json
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from k3mega.rl.episode import FORMAT, Group
from k3mega.utils.errors import UserError

_RECORD_START = b'{"format": '
_PIECE_BYTES = 1 << 24


def _append(file: BinaryIO, records: list[dict[str, Any]]) -> bytes:
    """Appends records as JSON Lines, waits until they are on disk, and returns the bytes written."""
    data = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode(errors="replace")
    file.write(data)
    file.flush()
    os.fsync(file.fileno())
    return data


class Ledger:
    """Appends episodes to the output file, and remembers their rewards from one start to the next."""

    def __init__(self, out: Path, identity: dict[str, Any]) -> None:
        """Opens or resumes `out`. `identity` holds all that must be the same for a second start to resume it."""
        self.rewards: dict[tuple[str, int], dict[int, float]] = {}
        """The episodes' rewards, by environment and task, and then by sample."""
        self.reward_parts: dict[tuple[str, int], list[dict[str, float]]] = {}
        """The parts of each reward that was a dictionary, by environment and task."""
        self._checksum = 0
        self._out = out
        self._path = out.with_name(f".{out.name}.ledger")
        is_new = not out.exists()
        if not is_new and not (out.is_file() and (self._path.exists() or not out.stat().st_size)):
            raise UserError(f"--out {out} exists, and `k3mega rollout` did not write it. Name another file.")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            self._file = out.open("ab")
            self._ledger = self._path.open("a+b")
            fcntl.lockf(self._ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another k3mega is writing {out}. Stop it, or name another file.") from None
        except OSError as error:
            raise UserError(f"--out {out} cannot be written: {error.strerror}. Name another file.") from None
        self._ledger.seek(0)
        lines = [] if is_new else [line for line in self._ledger if line.endswith(b"\n")]
        if len(lines) > 1 or (lines and out.stat().st_size):
            self._file.truncate(self._read(lines, {"format": FORMAT} | identity))
            self._ledger.truncate(sum(map(len, lines)))
        elif out.stat().st_size:
            raise UserError(f"{self._path} is damaged, so {out} cannot be resumed. Name another file.")
        else:
            self._ledger.truncate(0)
            _append(self._ledger, [{"format": FORMAT} | identity])

    def _read(self, lines: list[bytes], identity: dict[str, Any]) -> int:
        """Loads the rewards in the ledger's lines, and returns how many bytes of the output file they account for."""
        try:
            before, *entries = map(json.loads, lines)
            changes = [key for key in before if before[key] != identity.get(key)]
            for entry in entries:
                self.rewards.setdefault((entry["env"], entry["index"]), {}).update(entry["rewards"])
                self.reward_parts.setdefault((entry["env"], entry["index"]), []).extend(entry.get("parts", []))
            length, self._checksum = (entries[-1]["bytes"], entries[-1]["crc"]) if entries else (0, 0)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._path} is damaged, so {self._out} cannot be resumed. Name another file.") from None
        if changes:
            what = ", ".join(changes[:4])
            raise UserError(f"{self._out} was begun with another {what}. Change that back, delete it, or name another.")
        if not self._is_as_written(length):
            raise UserError(f"{self._out} has been changed since it was written. Name another file.")
        return length

    def _is_as_written(self, length: int) -> bool:
        """Returns whether the first `length` bytes are unchanged, and only one group's unfinished write follows."""
        checksum = 0
        with self._out.open("rb") as file:
            while piece := file.read(min(_PIECE_BYTES, length - file.tell())):
                checksum = zlib.crc32(piece, checksum)
            starts = [line.partition(b', "sample"')[0] for line in file]
        is_ours = all(_RECORD_START.startswith(x[: len(_RECORD_START)]) and starts[0].startswith(x) for x in starts)
        return checksum == self._checksum and is_ours

    def add(self, group: Group, records: list[dict[str, Any]]) -> None:
        """Writes a group's records and notes its rewards.

        A failed episode is not noted, so the next start runs it again.
        """
        self._checksum = zlib.crc32(_append(self._file, records), self._checksum)
        rewards = [(episode.sample, episode.reward) for episode in group.scored]
        parts = [episode.reward_parts for episode in group.scored if episode.reward_parts]
        file = {"bytes": self._out.stat().st_size, "crc": self._checksum}
        _append(self._ledger, [{"env": group.env, "index": group.index, "rewards": rewards, "parts": parts} | file])
        self.rewards.setdefault((group.env, group.index), {}).update(rewards)
        self.reward_parts.setdefault((group.env, group.index), []).extend(parts)

    def close(self) -> None:
        self._file.close()
        self._ledger.close()
