"""Checks a machine or an allocation before a run is trusted to it."""

import platform
import socket
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.batch.row import pack_documents
from k3mega.config.compose import compose
from k3mega.config.curriculum import Phase
from k3mega.config.layout import resolve_layout
from k3mega.config.schema import Config, RankSettings
from k3mega.config.tuning import Tuning
from k3mega.diagnose.bandwidth import measure_groups
from k3mega.diagnose.timing import machine
from k3mega.job.kernel_checks.case import Case, Finding, relative_error
from k3mega.job.kernel_checks.cases import Cases
from k3mega.job.kernel_checks.run import check_fp8_gemm, check_kernels
from k3mega.model.init import initialise
from k3mega.model.rank_model import RankModel
from k3mega.parallel.groups import process_groups
from k3mega.runtime.allocator import allocator_settings
from k3mega.runtime.backend import Backend, choose_backend, missing_for_te
from k3mega.runtime.hooks import HOOKS, check_hooks
from k3mega.runtime.process import has_gpu
from k3mega.runtime.timeouts import group_timeout
from k3mega.runtime.versions import PACKAGES, package_versions, untested_versions

# The head sizes are K3's.
_STEP_MODEL = (
    "model.hidden_size=512 model.kda.head_dim=128 model.mla.key_dim=128 model.mla.shared_key_dim=64 "
    "model.mla.value_dim=128 model.mtp.enabled=true"
)
_OPTIONAL = {"triton": "triton", "fla-core": "triton", "transformer-engine": "transformer_engine"}


def _versions() -> dict[str, str]:
    versions = {"device": machine(), "Python": platform.python_version()}
    versions |= dict.fromkeys(PACKAGES, "not installed") | package_versions()
    if has_gpu():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version()), "NCCL": nccl}
    return versions | {"CUDA allocator": allocator_settings() or "PyTorch's defaults"}


def _by_place[T](value: T) -> dict[str, T]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (f"rank {dist.get_rank()} on {socket.gethostname()}", value))
    return dict(everyone)


def _report_versions() -> int:
    """Returns the count of problems, as the other reports do."""
    (_, first), *others = _by_place(_versions()).items()
    say("\n".join(["Versions", *(f"  {name}: {version}" for name, version in first.items())]))
    differing = [(place, name, own[name]) for place, own in others for name in own if own[name] != first.get(name)]
    for place, name, version in differing:
        say(f"  WRONG: {place} has {name} {version}")
    for untested in untested_versions():
        say(f"  {untested}")
    return len(differing)


def _report_hooks() -> int:
    say("Private names")
    problems = 0
    for package, hooks in HOOKS.items():
        if (needed := _OPTIONAL.get(package)) and not find_spec(needed):
            say(f"  {package}: not checked, since {needed} is not installed")
            continue
        try:
            check_hooks(package)
            say(f"  {package}: all {len(hooks)} as expected")
        except UserError as error:
            say(f"  WRONG: {error}")
            problems += 1
    return problems


def _report(findings: Iterable[Finding]) -> int:
    """Each check's worst rank, and every rank that fails it."""
    problems = 0
    for finding in findings:
        everyone = _by_place(finding)
        failed = [f"  {found} ({place})" for place, found in everyone.items() if not found.passed]
        say("\n".join(failed) or f"  {max(everyone.values(), key=lambda found: found.error)}")
        problems += bool(failed)
    return problems


def _gradients(backend: Backend, overrides: list[str], length: int, cp: int = 1) -> Tensor:
    """Every gradient of one step of a small K3, end to end. All data-parallel ranks take the same sequence."""
    config = compose([*_STEP_MODEL.split(), *overrides])
    layout = resolve_layout(config.model, RankSettings(cp=cp), None, dist.get_world_size())
    row = pack_documents(np.split(np.random.default_rng(0).integers(256, size=length), [37, 38]))
    with process_groups(layout) as groups:
        model = RankModel(config.model, layout, groups, backend)
        initialise(model.tensors(), config.seed, config.model.init_std)
        model.prepare_gradients()
        model.backward(model.batch_of([row] * layout.dp))
        boxes = model.boxes(lambda tensor: getattr(tensor, "main_grad", tensor))
        return torch.cat([box.data.flatten() for box in sorted(boxes, key=lambda box: box.name)])


def te_against_local(backend: Backend) -> Finding:
    # Routing is forced, so that rounding cannot flip it.
    both = (backend, replace(backend, name="local", fp8=None, quantised=()))
    error = relative_error(*(_gradients(each, ["model.moe.balancing=forced"], 256) for each in both))
    return Finding(f"one step, {backend}, against the local back end", error, 0.3 if backend.fp8 else 0.06)


def _split_against_whole(backend: Backend, cp: int) -> Finding:
    """The kernels that exchange KDA's state run only under context parallelism."""
    dense = ["model.moe.first_layer=4"]
    error = relative_error(*(_gradients(backend, dense, 64 * cp, ranks) for ranks in (cp, 1)))
    return Finding(
        f"one step at cp={cp} against cp=1", error, 0.06 if has_gpu() or backend.dtype != torch.float32 else 1e-4
    )


def _report_te(config: Config, backend: Backend) -> int:
    say("Transformer Engine")
    if missing := missing_for_te(None):
        say(f"  not checked. Missing: {'; '.join(missing)}.")
        return 0
    bf16 = replace(backend, name="te", dtype=torch.bfloat16, fp8=None)
    problems = _report([te_against_local(bf16)])
    if missing := missing_for_te(config.fp8_recipe):
        say(f"  FP8 not checked. Missing: {'; '.join(missing)}.")
        return problems
    return problems + _report(
        [check_fp8_gemm(config.fp8_recipe), te_against_local(replace(bf16, fp8=config.fp8_recipe))]
    )


def _cases(config: Config, backend: Backend, phases: list[Phase]) -> Iterator[Case]:
    """All of the first phase's. Of the later ones' only KDA's, whose kernels change with the layout."""
    for phase in phases:
        layout = phase.layout
        tokens = layout.micro_batch_size * phase.seq_len // layout.cp if has_gpu() else 0
        group = dist.new_subgroups(layout.cp, timeout=group_timeout())[0] if layout.cp > 1 else None
        cases = Cases(config.model, backend, tokens, layout.tp, group, Tuning.of(config))
        yield from chain(cases, cases.decoding()) if phase is phases[0] else cases.kda()


def examine(config: Config, phases: tuple[Phase, ...]) -> int:
    """Every rank calls it. Returns the count of problems."""
    layout = phases[0].layout
    problems = _report_versions() + _report_hooks()
    backend = choose_backend(config)
    say(f"Kernels ({backend}), against their references, with gradients")
    runnable = [phase for phase in phases if layout.ranks % phase.layout.cp == 0]
    problems += _report(check_kernels(_cases(config, backend, runnable)))
    if (cp := max(phase.layout.cp for phase in runnable)) > 1:
        problems += _report([_split_against_whole(replace(backend, fp8=None), cp)])
    problems += _report_te(config, backend)
    say(f"Bandwidth on {layout}" + (": nothing to measure" if layout.ranks == 1 else ""))
    for bandwidth in measure_groups(layout):
        say(f"  {bandwidth}")
        problems += not bandwidth.passed
    say(f"Problems found: {problems}." if problems else "No problems found.")
    return problems
