"""`k3mega plan` as users run it, and what training does with the plan."""

import json
import math
import random
import re
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from k3mega.config.compose import compose
from k3mega.config.run_dir import run_dir
from k3mega.job.train import run
from k3mega.model_description.costs import Message
from k3mega.model_description.phases import resolve_phases
from k3mega.parallel.groups import Groups
from k3mega.plan import search
from k3mega.plan.estimate import Estimate
from k3mega.plan.memory import GIB, least_memory
from k3mega.plan.network import cross
from k3mega.plan.setup import set_up
from k3mega.plan.summary import plan
from k3mega.plan.timing import least_seconds
from k3mega.tracking import memory
from tests.support.models import small_run
from tests.support.program import in_a_process, k3mega, metrics, refused
from tools.planning_tables import GPU_RECIPES, pages

WIDE = ["model.kda.heads=8", "model.mla.heads=8", "curriculum.batch_tokens=8192"]


def planned(*overrides):
    config = compose(overrides)
    return plan(config, resolve_phases(config))["phases"]


@pytest.mark.parametrize(
    "overrides", [f"recipe={name}" for name in GPU_RECIPES] + ["recipe=k3 curriculum=k3_four_stage"]
)
def test_every_phase_of_every_recipe_fits_in_72_gib(overrides):
    phases = planned(*overrides.split())
    if compose(overrides.split()).method == "pretrain":
        assert {8192, 65536, 1048576} <= {phase["seq_len"] for phase in phases}
    assert len({phase["gpus"] for phase in phases}) == 1, "one job runs every phase"
    for phase in phases:
        assert phase["peak_memory_gib"] < 72
        assert phase["memory_gib"]["headroom"] > (6 if phase["gpus"] > 1 else 1)


def test_no_stage_of_k3_reaches_across_a_block_on_2048_gpus():
    for phase in resolve_phases(compose(["recipe=k3"])):
        assert phase.layout.ranks == 2048
        assert set(range(0, 93, 12)) <= {stage.layers.start for stage in phase.layout.stages}


def test_k3s_experts_send_under_a_terabyte_between_nodes():
    assert planned("recipe=k3")[0]["traffic"]["ep"]["infiniband_bytes"] < 1e12


@pytest.mark.parametrize("millions", [194, 241, 296, 436, 528])
def test_the_studys_models_have_its_active_parameters(millions):
    config = compose([f"recipe=attn_res_{millions}m"])
    active = plan(config, ())["parameters"]["active"] - config.model.vocab_size * config.model.hidden_size
    assert active == pytest.approx(millions * 1e6, rel=0.02)


def test_the_docs_tables_are_true():
    for path, text in pages():
        assert path.read_text() == text, "run: .venv/bin/python -m tools.planning_tables"


def test_the_report_warns_of_a_step_that_could_be_taken_for_a_hang():
    assert "Warning" not in k3mega("plan", "recipe=k3_fewest").out
    assert k3mega("plan", "recipe=k3_fewest", "train.hang_seconds=1500").out.count("Raise train.hang_seconds") == 1


def test_the_report_says_what_does_not_fit():
    overrides = "recipe=k3", "parallel.phases.ctx_1m.offload=[]"
    report = k3mega("plan", *overrides).out
    assert re.findall(r"which (fits|DOES NOT FIT) in 79.6 GiB", report) == ["fits", "fits", "DOES NOT FIT"]
    assert "These phases do not fit: ctx_1m." in refused("plan", *overrides, "--strict")
    report = k3mega("plan", "recipe=k3_48b", "cluster.host_memory_gib=1024").out
    assert re.findall(r"which (fits|DOES NOT FIT) in 1,024 GiB", report) == ["fits", "fits", "DOES NOT FIT"]
    assert "do not fit: ctx_1m." in refused("plan", "recipe=k3_48b", "cluster.host_memory_gib=1024", "--strict")


def test_advice_for_a_phase_can_be_pasted():
    overrides = ["recipe=k3", "--gpus", 4096, "--json"]
    for _ in range(3):
        message = refused("plan", *overrides)
        assert "has 4096 ranks" in message
        overrides += message.partition("that work:\n")[2].splitlines()[0].split()
    assert {phase["gpus"] for phase in json.loads(k3mega("plan", *overrides).out)["phases"]} == {4096}


def test_the_buffers_of_tensor_parallel_overlap_count():
    """`make test-te` holds their size to what Transformer Engine allocates."""
    layout = "backend=te", *(f"parallel.phases.ctx_1m.{each}" for each in ("tp=8", "cp=1"))
    without, with_them = (
        planned("recipe=k3_one_node", *layout, f"parallel.tp_overlap={choice}")[-1] for choice in (False, True)
    )
    assert with_them["peak_memory_gib"] - without["peak_memory_gib"] == pytest.approx(with_them["tp_overlap_gib"])
    assert without["fits"] and not with_them["fits"]


def sends(operation, members, size):
    """Each (sender, receiver, bytes) of a collective, simulated step by step. Each member hands it `size` bytes."""
    ring = list(zip(members, members[1:] + members[:1], strict=True))
    if operation == "all_to_all":
        return [(one, other, size / len(members)) for one in members for other in members if one != other]
    if operation == "sum":
        return sends("scatter", members, size) + sends("gather", members, size / len(members))
    piece = size if operation == "gather" else size / len(members)
    return [(one, following, piece) for _ in members[1:] for one, following in ring]


@pytest.mark.parametrize("layout", ["tp=8 dp=4 pp=2 ep=32", "tp=2 cp=2 dp=8 ep=16", "cp=16 dp=2 ep=4"])
def test_bytes_are_shared_between_the_links_as_the_real_groups_lie_in_nodes(layout):
    settings = (f"parallel.{each}" for each in layout.split())
    config = compose([*settings, "model.moe.balancing=forced", "model.moe.experts=32", *WIDE])
    setup = set_up(config, resolve_phases(config)[0])

    def check():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=setup.layout.ranks)
        groups = Groups(setup.layout)
        on_rings = {"tp": groups.tp, "cp": groups.cp, "dp": groups.dp_cp, "expert_dp": groups.expt_dp}
        cases = [(name, group, each) for name, group in on_rings.items() for each in ("gather", "scatter", "sum")]
        cases += [("ep_across", groups.ep_across, "all_to_all"), ("ep_within", groups.ep_within, "all_to_all")]
        for name, group, operation in cases:
            members, by_link = dist.get_process_group_ranks(group), [0, 0]
            for sender, receiver, size in sends(operation, members, 960):
                by_link[sender // 8 != receiver // 8] += size / len(members)
            crossing = cross(setup, Message(name, operation, 960))
            assert [crossing.nvlink, crossing.infiniband] == pytest.approx(by_link), (name, operation)

    in_a_process(check)


def test_only_overlap_that_is_switched_on_counts():
    def exposed(kind, *overrides):
        return planned("recipe=k3", *overrides)[0]["traffic"][kind]["exposed_s"]

    whole = exposed("ep", "parallel.pair_passes=false", "parallel.dispatch_chunks=0")
    # No more is hidden than `k3mega bench overlap` measured.
    assert 0.199 < exposed("ep") / whole < 0.3 and 0.449 < exposed("ep", "parallel.pair_passes=false") / whole < 0.8
    assert exposed("tp") == exposed("tp", "parallel.tp_overlap=false")  # blockwise FP8 cannot
    assert exposed("tp", "fp8_recipe=tensorwise") < exposed("tp")


def test_offloading_is_charged_for_pcie_and_the_hosts_memory():
    def exposed(*overrides):
        return planned("recipe=k3", *overrides)[0]["offload_s"]

    assert 0 < 2 * exposed() < min(exposed("cluster.pcie_gb_per_s=32"), exposed("cluster.host_gb_per_s=300"))
    assert exposed("parallel.offload=[]") == 0


SEARCHED = ("recipe=k3_one_node", "curriculum=constant", "curriculum.seq_len=262144", "curriculum.batch_tokens=1048576")


@pytest.mark.slow
def test_the_search_prints_overrides_that_give_its_figures():
    (found,) = json.loads(k3mega("plan", *SEARCHED, "--search", "--gpus", 4, "--json").out)["phases"]
    times = [layout["step_time_s"] for layout in found["layouts"]]
    assert len(times) == 5 and times == sorted(times)
    for layout in found["layouts"]:
        (phase,) = planned(*SEARCHED, *layout["overrides"].split())
        assert (phase["gpus"], phase["step_time_s"]) == (4, layout["step_time_s"])
        assert phase["peak_memory_gib"] == layout["peak_memory_gib"] < 72
    assert "Nothing fits" in k3mega("plan", "recipe=k3", "--search", "--gpus", 8).out


def test_the_search_weighs_tokens_for_each_launch_against_memory():
    """The batch has 27 sequences, so the sizes are 1, 3, 9 and 27."""

    def best(memory_gib):
        model = "model=k3_one_gpu", "model.hidden_size=512", "model.mla.kv_rank=256"
        batch = "curriculum.seq_len=8192", f"curriculum.batch_tokens={27 * 8192}"
        config = compose([*model, *batch, f"cluster.memory_gib={memory_gib}", "cluster.host_memory_gib=0.1"])
        (found,) = search.search(config, resolve_phases(config)[0], 1, 1)
        return found.setup.layout.micro_batch_size, found.setup.layout.recompute, found.step_seconds

    roomy, tight = best(80), best(24)
    assert roomy[:2] == (27, "none")
    # Nine sequences would fit with nothing recomputed, but the GPU would wait for its host.
    assert tight[:2] == (27, "full") and tight[2] > roomy[2]


def test_the_searchs_bounds_never_hide_a_layout():
    config = compose([*SEARCHED, "model.layers=8"])
    (phase,) = resolve_phases(config.model_copy(update={"parallel": type(config.parallel)()}))
    rng = random.Random(0)
    for layout in list(search._layouts(config, phase, 4))[::2]:
        setup = set_up(config, type(phase)(**vars(phase) | {"layout": layout}))
        recomputing = setup.with_layout(recompute=rng.choice(search._RECOMPUTED))
        for policy in (setup, rng.choice(list(search._policies(recomputing, math.inf, math.inf)))):
            assert least_memory(policy) <= Estimate(policy).worst.total
            assert least_seconds(policy) <= Estimate(policy).step_seconds


@pytest.mark.parametrize("recompute", search._RECOMPUTED, ids=str)
def test_the_search_finds_the_policies_within_its_limits_from_a_few_of_them(recompute, monkeypatch):
    config = compose(["recipe=k3_48b", "kernels.experimental=true"])
    setup = set_up(config, resolve_phases(config)[1]).with_layout(recompute=recompute)
    every = list(search._policies(setup, math.inf, math.inf))
    assert len(every) == 3 * (2 if recompute == "full" else 16)
    for limit, slowest in product(*(sorted(map(bound, every))[::5] for bound in (least_memory, least_seconds))):
        expected = [x for x in every if least_memory(x) <= limit and least_seconds(x) <= slowest]
        assert list(search._policies(setup, limit, slowest)) == expected

    bounded = []
    monkeypatch.setattr(search, "least_seconds", lambda each: bounded.append(each) or least_seconds(each))
    assert not list(search._policies(setup, math.inf, 0)) and len(bounded) == 1
    monkeypatch.setattr(search, "least_memory", lambda each: bounded.append(each) or least_memory(each))
    assert not list(search._policies(setup, 0, math.inf)) and len(bounded) == 2


def test_a_run_logs_its_memory_and_its_checkpoint_is_as_planned(corpus):
    arguments = small_run(
        corpus, "train.stop_after=2", "model.hidden_size=512", "model.mtp.enabled=true", "parallel.pp=2"
    )
    (phase,) = planned(*arguments[1:], "cluster=cpu")
    line = f"Peak memory: {phase['peak_memory_gib']:.3f} GiB of tensors predicted; the process grew by 0."
    assert k3mega(*arguments).out.count(line) == Path("run/train.log").read_text().count(line) == 1
    saved = sum(file.stat().st_size for file in Path("run/checkpoints").rglob("*.distcp"))
    assert saved / GIB == pytest.approx(phase["checkpoint_gib"], rel=0.15)  # each small tensor has a header


def test_a_gpu_run_is_refused_if_a_later_phase_cannot_fit(corpus, monkeypatch):
    """Only the GPU is faked: its presence and its memory, and only where the check looks."""
    phases = {"short": 64, "long": 2**22}
    arguments = [each for each in small_run(corpus, "train.stop_after=1") if not each.startswith("curriculum.")]
    for name, length in phases.items():
        arguments += [f"curriculum.phases.{name}.{key}={length}" for key in ("seq_len", "batch_tokens", "tokens")]
    for module in (memory, run):
        monkeypatch.setattr(module, "has_gpu", lambda: True)
    for name, answer in {
        "get_device_properties": SimpleNamespace(total_memory=8 * GIB),
        "reset_peak_memory_stats": None,
        "max_memory_allocated": GIB,
        "mem_get_info": (5 * GIB, 8 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    message = refused(*arguments)
    assert "Phase long would need" in message and "a GPU here has 8.0" in message and "Phase short" not in message
    assert "1.000 actual; with headroom 1.5 predicted, 3.0 in use" in k3mega(*arguments, "train.check_memory=false").out
    assert len(metrics()) == 1


def test_cluster_recipes_need_a_folder_and_hardware_does_not_name_one():
    assert "Add run.dir=" in refused("train", "recipe=k3", "--check", 2048)
    assert "needs data" in refused("train", "recipe=k3", "run.dir=a", "--check", 2048)
    assert run_dir(compose(["cluster=h200"])) == run_dir(compose([]))
