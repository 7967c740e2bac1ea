"""Finds the files that the user means."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from k3mega.base.errors import UserError

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


def find_files(inputs: Sequence[str], output: Path | None = None) -> list[Path]:
    """Files, folders and globs, in a fixed order and each once. Hidden files and `output` are left out."""
    found: dict[Path, Path] = {}
    for name in inputs:
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise UserError(f"{name} does not exist, and matches no file. Check the path.")
        files = [file for match in matches for file in _walk(match)]
        if output is not None:
            files = [file for file in files if not file.resolve().is_relative_to(output.resolve())]
        if not files:
            raise UserError(f"{name} holds no files. Give text, JSON Lines or Parquet files.")
        for file in files:
            if not file.is_file():
                raise UserError(f"{file} is not a regular file, or is a broken link. Remove it, or name the others.")
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def standard_library() -> list[Path]:
    """The Python standard library's source, without its tests."""
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if name not in _NOT_LIBRARY and name.isidentifier())
        # The sysconfig data describes this machine's build.
        files += [Path(folder, n) for n in sorted(names) if n.endswith(".py") and not n.startswith("_sysconfigdata")]
    return files
