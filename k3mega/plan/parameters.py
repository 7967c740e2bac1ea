"""The parameters that one rank holds, in the order of the modules'. Tests hold them equal to the built model's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from k3mega.config.stages import Stage
from k3mega.model_description import weights as listed
from k3mega.model_description.lora_qat import is_adapter
from k3mega.model_description.mixer import Mixer
from k3mega.model_description.weight import COLUMNS, ROWS, Weight
from k3mega.plan.setup import Part, Setup, is_sublayer
from k3mega_kernels.mxfp4 import GROUP

Role = Literal["column", "row", "whole", "expert", "key_value", "vocabulary", "vector"]
_MOE = "block_sparse_moe."
_BY_SPLIT: dict[int | None, Role] = {ROWS: "column", COLUMNS: "row", None: "whole"}


@dataclass(frozen=True, eq=False)
class Parameter:
    """One parameter tensor of one rank. Several of the model's weights may be fused in it."""

    role: Role
    shape: tuple[int, int]
    """The parameter's shape on this rank. Whatever is not a matrix counts as one row."""
    matrices: tuple[Weight, ...] = ()
    """The weight matrices that are fused in this parameter."""
    fp8: bool = False
    fp32: bool = False
    is_replicated: bool = False
    """Whether each tensor-parallel rank has a copy."""
    is_tied: bool = False
    """Whether it is the embedding, of which the MTP stage has a copy."""
    is_trained: bool = True
    is_packed: bool = False
    is_adapter: bool = False

    @cached_property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def elements(self) -> int:
        """The elements that hold the parameter.

        In MXFP4 they are bytes: one for two codes, and one for each group's scale.
        """
        return self.size // 2 + self.size // GROUP if self.is_packed else self.size

    def bytes(self, setup: Setup) -> int:
        return self.elements * (1 if self.is_packed else 4 if self.fp32 else setup.value_bytes)


def _fused(setup: Setup, *weights: Weight, role: Role | None = None) -> Parameter:
    """Returns the parameter that holds one rank's shards of these weights, stacked by rows."""
    first = weights[0]
    lora_qat, tp = setup.lora_qat, setup.layout.tp
    trained = lora_qat.trains(first)
    is_replicated = first.split is None and not first.is_routed_expert
    if len(first.shape) != 2:
        size = sum(weight.size for weight in weights) // (1 if is_replicated else tp)
        return Parameter("vector", (1, size), fp32=first.fp32, is_replicated=is_replicated, is_trained=trained)
    shape = [sum(weight.shape[0] for weight in weights), first.shape[1]]
    if first.split is not None:
        shape[first.split] //= tp
    role = role or ("expert" if first.is_routed_expert else _BY_SPLIT[first.split])
    matrices = () if role == "vocabulary" else weights
    fp8 = first.fp8 and setup.fp8 and not (role == "expert" and lora_qat.changes_experts)
    plain = Parameter(role, (shape[0], shape[1]), matrices, fp8, is_replicated=is_replicated, is_trained=trained)
    adapts = is_adapter(first.name)
    return replace(plain, is_adapter=adapts, is_packed=role == "expert" and lora_qat.lora.pack_experts and not adapts)


def _with_adapters(setup: Setup, parameter: Parameter) -> list[Parameter]:
    """Returns a parameter with its LoRA factors. The As of fused weights are fused too, and so are the experts' Bs."""
    if parameter.role == "expert":
        factors = setup.lora_qat.factors(parameter.matrices[0]) or ()
        return [parameter, *(_of_each_expert(setup, factor) for factor in factors)]
    pairs = [pair for pair in map(setup.lora_qat.factors, parameter.matrices) if pair]
    if not pairs:
        return [parameter]
    ups = (_fused(setup, up, role="key_value" if parameter.role == "key_value" else None) for _, up in pairs)
    return [parameter, _fused(setup, *(down for down, _ in pairs)), *ups]


def _of_each_expert(setup: Setup, weight: Weight) -> Parameter:
    """Returns the parameter that stacks this weight of all the rank's experts."""
    one = _fused(setup, weight)
    count = setup.local_experts
    return replace(one, shape=(count * one.shape[0], one.shape[1]), matrices=one.matrices * count)


def _by_name(weights: Iterable[Weight], under: str) -> dict[str, Weight]:
    return {weight.name.removesuffix(".weight"): replace(weight, name=under + weight.name) for weight in weights}


def _parameters(setup: Setup, weights: Iterable[Weight], under: str, *fused: str) -> list[Parameter]:
    """Returns a parameter for each of `fused`, which names its weights, unless the model lacks them."""
    named = _by_name(weights, under)
    return [_fused(setup, *(named[name] for name in names)) for names in map(str.split, fused) if names[0] in named]


def _mixer(setup: Setup, mixer: Mixer) -> list[Parameter]:
    named = _by_name(mixer.weights(setup.model), "self_attn.")
    return [
        _fused(setup, *(named[name] for name in names), role="key_value" if names[0] in mixer.key_projections else None)
        for names in mixer.fused_weights(setup.model, setup.fp8)
    ]


def _ffn(setup: Setup, width: int, under: str) -> list[Parameter]:
    return _parameters(setup, listed.ffn_weights(setup.model, width), under, "gate_proj up_proj", "down_proj")


def _moe(setup: Setup) -> list[Parameter]:
    """Returns a MoE layer's parameters: the router, the routed experts with their latent, and the shared experts."""
    moe = setup.model.moe
    weights = list(listed.moe_weights(setup.model))
    gate, up, down = (replace(x, name=_MOE + x.name) for x in weights if x.is_routed_expert)
    # Transformer Engine has a parameter for each expert, and the `local` back end stacks them.
    separate, stacked = (1, setup.local_experts) if setup.stacks_experts else (setup.local_experts, 1)
    if setup.lora_qat.changes_experts:
        experts = [_of_each_expert(setup, weight) for weight in (gate, up, down)]
    else:
        gate_and_up = _fused(setup, *[gate, up] * stacked)
        fused_down = _fused(setup, *[down] * stacked)
        experts = [gate_and_up] * separate + [fused_down] * separate
    return [
        *_parameters(setup, weights, _MOE, "gate"),
        *experts,
        *_parameters(setup, weights, _MOE, "routed_expert_down_proj", "routed_expert_norm", "routed_expert_up_proj"),
        *(_ffn(setup, moe.shared_width, f"{_MOE}shared_experts.") if moe.shared_experts else []),
    ]


def part_parameters(setup: Setup, part: Part) -> list[Parameter]:
    """Returns a part's parameters, without the norms and AttnRes sites between the parts."""
    return _part_parameters(setup.of_weights, part)


@lru_cache(maxsize=256)
def _part_parameters(setup: Setup, part: Part) -> list[Parameter]:
    own = _without_adapters(setup, part)
    return [each for parameter in own for each in _with_adapters(setup, parameter)] if setup.lora_qat.lora.rank else own


def _without_adapters(setup: Setup, part: Part) -> list[Parameter]:
    if mixer := setup.mixer(part):
        return _mixer(setup, mixer)
    match part:
        case "dense":
            return _ffn(setup, setup.model.dense_width, "mlp.")
        case "moe":
            return _moe(setup)
        case "mtp_merge":
            return _parameters(setup, listed.mtp_weights(setup.model), "", "eh_proj")
        case _:
            name = "lm_head.weight" if part == "head" else "model.embed_tokens.weight"
            return [_fused(setup, listed.outer_weights(setup.model)[name], role="vocabulary")]


def stage_parameters(setup: Setup, stage: Stage) -> list[Parameter]:
    """Returns all of a stage's parameters in the modules' order, with the norms and AttnRes sites."""
    model = setup.model
    parts = setup.parts(stage)
    of = {part: part_parameters(setup, part) for part in {part for part, _ in parts}}
    gain = [_fused(setup, listed.outer_weights(model)["model.norm.weight"])]
    site = gain * (3 if model.attn_res_block else 1)
    found = [replace(each, is_tied=model.mtp.enabled and setup.layout.pp > 1) for each in of.get("embedding", [])]
    for part, layer in parts:
        if is_sublayer(part) and layer < model.layers:
            found += site + of[part]
    if "head" not in of:
        return found
    found += site
    if model.mtp.enabled:
        attention, ffn = (of[part] for part, layer in parts if is_sublayer(part) and layer == model.layers)
        found += gain * 2 + of["mtp_merge"] + gain + attention + gain + ffn + gain
    return found + of["head"]


def frozen_parameters(setup: Setup, pipeline_rank: int) -> list[Parameter]:
    """Returns the parameters of a rank that are not trained."""
    lora_qat = setup.lora_qat
    has_frozen_indexers = lora_qat.freezes_indexers and setup.model.mla.sparse.top_k
    stages = setup.stages_of(pipeline_rank) if lora_qat.freezes_weights or has_frozen_indexers else ()
    return [each for stage in stages for each in stage_parameters(setup, stage) if not each.is_trained]
