"""Imports Transformer Engine's real Python on a machine that cannot load its compiled parts."""

import enum
import importlib.machinery
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

# Beside the environment's packages and not among them: megatron-core fails to import with half of Transformer Engine.
FOLDER = Path(sys.prefix) / "te-python"
_DTYPES = "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat4E2M1"


class _AnyEnum(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return cls.__members__.setdefault(name, cls(len(cls.__members__)))


class _Extension(types.ModuleType):
    DType = enum.IntEnum("DType", _DTYPES, start=0)
    FP8FwdTensors = enum.IntEnum("Fwd", [f"GEMM{n}_{x}" for n in "123" for x in ("INPUT", "WEIGHT", "OUTPUT")], start=0)
    FP8BwdTensors = enum.IntEnum("Bwd", [f"GRAD_{x}{n}" for n in "123" for x in ("OUTPUT", "INPUT")], start=0)

    def get_cudnn_version(self):
        return 92000

    def get_cublasLt_version(self):
        return 130100

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        made = _AnyEnum(name, (int,), {"__members__": {}}) if name[0].isupper() else mock.MagicMock(name=name)
        setattr(self, name, made)
        return made


def import_transformer_engine():
    if not FOLDER.is_dir():
        raise pytest.UsageError("run `make test-te`, which fetches Transformer Engine's Python")
    sys.path.append(str(FOLDER))
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # skips loading the core library
    sys.modules["transformer_engine_torch"] = _Extension("transformer_engine_torch")
    package = sys.modules["transformer_engine"] = types.ModuleType("transformer_engine")
    package.__path__ = [str(FOLDER / "transformer_engine")]
    package.__spec__ = importlib.machinery.ModuleSpec("transformer_engine", None, is_package=True)
    package.__version__ = next(FOLDER.glob("transformer_engine-*")).stem.partition("-")[2]
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda _framework: None
    importlib.import_module("transformer_engine.pytorch")

    from k3mega.runtime.process import prepare_process

    prepare_process()
    from tests.support import te_stand_ins

    h100 = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"].startswith("transformer_engine.")
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_properties = lambda *_: h100
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    te_stand_ins.install()
