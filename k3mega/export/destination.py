"""The folder that an export goes to. It appears whole or not at all, and replaces nothing but an earlier export."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from k3mega.base.errors import UserError
from k3mega.base.files import flush_to_disk, locked, read_json
from k3mega.checkpoint.history import EXPORT_RECORD, History

FORMAT = 1


def check_destination(out: Path, origins: list[Path], overwrite: bool) -> None:
    for origin in map(Path.resolve, origins):
        if out.resolve().is_relative_to(origin):
            raise UserError(f"{out} is the source, or inside it. Choose another folder.")
        if origin.parent.name == "checkpoints" and out.resolve().is_relative_to(origin.parent):
            raise UserError(f"{out} is among the run's checkpoints, where training would trip over it. Choose another.")
    try:
        if not out.exists():
            return
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Choose another folder.") from None
    if not out.is_dir():
        raise UserError(f"{out} is a file. Name a folder that does not exist yet.")
    if out.resolve().is_mount() or out.samefile("."):
        raise UserError(f"{out} is a mount point or the working folder, so it cannot be replaced. Name one inside it.")
    present = {path.name for path in out.iterdir()}
    if not present:
        return
    if EXPORT_RECORD not in present:
        raise UserError(f"{out} holds files that are not an export, and even --overwrite keeps those. Choose another.")
    if not overwrite:
        raise UserError(f"{out} holds an earlier export. Add --overwrite to replace it, or choose another folder.")
    if added := sorted(present - {EXPORT_RECORD, *read_json(out / EXPORT_RECORD).get("files", [])}):
        raise UserError(f"{out} also holds {', '.join(added)}, which --overwrite would lose. Move that out first.")


@contextmanager
def staged(out: Path, origins: list[Path], overwrite: bool, size: int, history: History) -> Iterator[Path]:
    """Yields an empty folder beside `out`, which takes its place if all goes well."""
    target = out.resolve()
    workshop = target.with_name(f".{target.name}.partial")
    new, old = workshop / "new", workshop / "old"
    with locked(workshop, "OUT"):
        try:
            for leftover in (new, old):  # of an export that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            if (free := shutil.disk_usage(workshop).free) < size:
                raise UserError(f"The export takes {size / 1e9:,.1f} GB, and {out} has room for {free / 1e9:,.1f} GB.")
            new.mkdir()
            yield new
            files = sorted(path.name for path in new.iterdir())
            record = {"format": FORMAT, "files": files, "history": history.model_dump()}
            (new / EXPORT_RECORD).write_text(json.dumps(record, indent=2) + "\n")
            for path in (*new.iterdir(), new):
                flush_to_disk(path)
            check_destination(out, origins, overwrite)  # hours may have passed
            if target.exists():
                target.rename(old)
            new.rename(target)
            flush_to_disk(target.parent)
        except OSError as error:
            raise UserError(f"{out} could not be written: {error}. Make room, or choose another folder.") from None
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(workshop, ignore_errors=True)
