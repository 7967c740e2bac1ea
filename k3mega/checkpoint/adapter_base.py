"""Knows the base of an adapter again, wherever it lies. It does not import torch."""

import hashlib
import json
from pathlib import Path

from k3mega.base.errors import UserError
from k3mega.checkpoint.store import MANIFEST, open_checkpoint
from k3mega.checkpoint.stored_model import StoredModel, find_model
from k3mega.checkpoint.tuning_record import BaseRecord
from k3mega.hf import hub
from k3mega.hf.config import read_architecture, text_config

_WINDOW_BYTES, _WINDOWS = 1 << 16, 1 << 15


def _identity(stored: StoredModel) -> str:
    """A folder of over 2 GiB is sampled evenly: for K3, 64 KiB of every 46 MB."""
    digest = hashlib.sha256(json.dumps(text_config(stored.architecture), sort_keys=True).encode())
    if stored.is_checkpoint:
        files = open_checkpoint(stored.folder).files
        digest.update(repr(sorted(item for item in files.items() if item[0].endswith(".distcp"))).encode())
        return digest.hexdigest()[:16]
    stored.fetch(hub.WEIGHT_FILES)
    sizes = {path: path.stat().st_size for path in sorted(stored.folder.glob("*.safetensors")) if path.is_file()}
    stride = max(_WINDOW_BYTES, sum(sizes.values()) // _WINDOWS)
    for path, size in sizes.items():
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_WINDOW_BYTES))
    return digest.hexdigest()[:16]


def record_base(stored: StoredModel | None, seed: int) -> BaseRecord:
    if stored is None:
        return BaseRecord(folder=None, identity=f"seed {seed}", seed=seed)
    return BaseRecord(folder=str(stored.folder.resolve()), identity=_identity(stored), hub_name=stored.hub_name)


def is_in_place(record: BaseRecord) -> bool:
    files = (Path(record.folder or "", name) for name in (MANIFEST, "config.json"))
    return record.folder is None or record.hub_name is not None or any(file.is_file() for file in files)


def find_base(adapter: StoredModel) -> StoredModel | None:
    """None for initial weights. It refuses any but those on which the adapter was trained."""
    record, where = adapter.tuning.base, "Say where it is with --base SOURCE, or to resume its run, with init.from=."
    assert record is not None
    if adapter.base_name:
        base = find_model(adapter.base_name)
    elif record.folder is None:
        return None
    elif record.hub_name:
        folder = hub.download(record.hub_name, ("config.json",), commit=Path(record.folder).name)
        base = StoredModel(folder, read_architecture(folder), is_checkpoint=False, hub_name=record.hub_name)
    elif is_in_place(record):
        base = find_model(record.folder)
    else:
        raise UserError(
            f"{adapter.folder} holds only an adapter, and its base is no longer at {record.folder}. {where}"
        )
    if (identity := _identity(base)) != record.identity:
        raise UserError(
            f"{base.folder} is not the base of the adapter in {adapter.folder}: it has the identity {identity}, and "
            f"that base had {record.identity} ({record.folder or 'initial weights'}). {where}"
        )
    return base


def folders_behind(stored: StoredModel) -> list[Path]:
    """Its own, and those of the bases that it cannot do without."""
    base = find_base(stored) if stored.tuning.lora.rank else None
    return [stored.folder, *(folders_behind(base) if base else [])]
