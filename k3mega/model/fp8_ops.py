"""Linears and routed experts in blockwise FP8, without Transformer Engine's modules, for `kernels.experimental`.

Forward quantises its input once, by rows for its own product and by columns for the weight's gradient, and saves only
the columns. Backward does the same with the output's gradient. `k3mega_kernels.fp8_gemm` describes the rounding.

The kernel that quantises a tensor also makes it, where it can: it gathers and unpacks the experts' rows, and computes
SiTU-GLU and its gradient. Such a tensor never exists in bf16, and autograd sees only a placeholder of its shape. In the
routed experts, the product before SiTU-GLU computes and quantises it while the product's result is still in registers.

Shapes: T tokens; N rows, sorted by expert; E experts on this rank; O outputs and I inputs on this rank.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from k3mega.model import local_ops
from k3mega.model.builder import Builder, LinearSpec
from k3mega.model.ffn import ThenGlu, bind_gate_up
from k3mega.model.megatron_config import K3TransformerConfig
from k3mega.model.saved import recompute, saved_tensors
from k3mega.model.split_linear import gather, own_weight, scatter_sum
from k3mega.parallel.token_dispatch import UnpermutedRows, placeholder
from k3mega_kernels import direct
from k3mega_kernels.fp8_gemm.layout import Columns, Gather, Glu, Rows, Tiles, Weights, blocks_in
from k3mega_kernels.fp8_gemm.with_deep_gemm import DeepGemms
from k3mega_kernels.fp8_rows import BLOCK
from k3mega_kernels.main_grad import mark_gradient_added

type Kernels = Any
"""The FP8 kernels: a module of `k3mega_kernels.fp8_gemm`, or a `TeGemms` or `DeepGemms` with the same functions."""

_Copies = dict[bool, tuple[Rows, Columns | None]]
_shared: ContextVar[tuple[Tensor, _Copies, bool] | None] = ContextVar("shared", default=None)


@contextmanager
def sharing_input(x: Tensor, is_remade: bool = False) -> Iterator[None]:
    """Makes all FP8 linears that read `x` inside the block share one quantised copy, and save it only once.

    If `x` `is_remade` in backward, so is that copy.
    """
    token = _shared.set((x, {}, is_remade))
    try:
        yield
    finally:
        _shared.reset(token)


class FusedGlu(NamedTuple):
    """The result of a SiTU-GLU, [T, C], which the next product computes while it quantises its input."""

    placeholder: Tensor
    glu: Glu
    saved: Tensor
    """The SiTU-GLU's input as backward will have it, which may be in FP8."""
    copies: tuple[Rows, Columns | None] | None = None
    """The FP8 copies that the next product needs, if the product before has already made them."""


type Input = Tensor | FusedGlu | UnpermutedRows


class Product(nn.Module):
    """Multiplies by one weight, or by several experts' weights that are stacked along the rows of one parameter.

    A `column` linear quantises its own tokens and gathers them in FP8, so each rank's first token starts a tile.
    """

    split: Literal["column", "row"] | None = None
    """How tensor parallelism splits the weight, as in `LinearSpec`. None if `group` has one rank."""
    group: ProcessGroup
    fuses_glu = True
    """Whether it takes a `ThenGlu` and a `FusedGlu`, which other linears do not."""
    recomputes_glu = False
    """Whether backward makes a `FusedGlu`'s FP8 copy again, so that forward need not save it."""
    next_saves_columns: Callable[[bool], bool] | None = None
    """The next product's `saves_glu_columns`, if this one's kernel also quantises the SiTU-GLU between the two."""
    packs_glu_input = False
    """Whether that kernel writes the SiTU-GLU's input only in FP8, which is how backward will have it."""
    gradient_is_stale = False
    """Whether `gradient_zeroing` has left an earlier step's values in the weight's `main_grad`, to be overwritten."""

    def __init__(
        self, kernels: Kernels, weight: nn.Parameter, experts: int | None, config: K3TransformerConfig
    ) -> None:
        """Wraps `weight`. `experts` counts the stacked weights, and is None for a dense linear."""
        super().__init__()
        self.kernels = kernels
        self.weight = weight
        self._experts = experts
        self.outputs = len(weight) // (experts or 1)
        self.inputs = weight.shape[1]
        self._dtype = config.params_dtype
        self._keeps_weight = config.k3_layout.keep_fp8_weights
        self._copies: dict[bool, Weights] = {}

    def forward(
        self, x: Input, tiles: Tiles | None = None, *, then: ThenGlu | None = None,
        gather_gradient: Callable[[], Gather] | None = None,
    ) -> Any:  # fmt: skip
        """Maps [T, I] to [T, O], apart from what sequence parallelism does to T. Stacked experts need `tiles`.

        With `then`, it returns the `FusedGlu` of that result. With `gather_gradient`, backward calls that function for
        the result's gradient, of which autograd has only a placeholder.
        """
        weight = self.weight
        learns = torch.is_grad_enabled()
        node = x if isinstance(x, Tensor) else x.placeholder
        if then is None:
            return direct.apply(_Product, weight, node, self, x, tiles, gather_gradient, learns)
        glu_weight = None if then.weight is None else then.weight.contiguous()
        with torch.no_grad():
            rows, columns = self._fp8_input(x, tiles, by_columns=learns and weight.requires_grad)
            if self.next_saves_columns:
                saved, copies = self.kernels.product_and_glu(
                    rows, self._fp8_weight(False, learns), tiles, self._dtype, glu_weight, then.caps,
                    self.next_saves_columns(learns), self.packs_glu_input,
                )  # fmt: skip
                out: Any = Gather(saved, None, self.outputs, self._dtype)
            else:
                out = self._product(rows, tiles, learns)
                copies = None
                del rows
                saves_fp8 = learns and not recompute.will_replay()
                saved = then.fp8_rows.quantise(out) if then.fp8_rows and saves_fp8 else out
        result = direct.apply(_GatedProduct, weight, node, glu_weight, self, tiles, then.caps, columns, saved)
        return FusedGlu(result, Glu(out, glu_weight, *then.caps), saved, copies)

    def saves_glu_columns(self, learns: bool) -> bool:
        """Returns whether forward saves the FP8 columns of an input that is a `FusedGlu`."""
        return learns and self.weight.requires_grad and not self.recomputes_glu

    def multiply(self, x: Input, tiles: Tiles | None, learns: bool, by_columns: bool) -> tuple[Tensor, Columns | None]:
        """Computes forward's product. Also returns the input's FP8 copy `by_columns`, for the weight's gradient."""
        rows, columns = self._fp8_input(x, tiles, by_columns)
        return self._product(rows, tiles, learns), columns

    def _fp8_input(self, x: Input, tiles: Tiles | None, by_columns: bool) -> tuple[Rows, Columns | None]:
        if isinstance(x, Tensor):
            return self._shared_fp8_input(x, tiles, by_columns)
        if isinstance(x, FusedGlu):
            return x.copies or self.kernels.quantise(x.glu, tiles, True, by_columns)
        return self.kernels.quantise(x.rows, tiles, True, by_columns)

    def _product(self, rows: Rows, tiles: Tiles | None, learns: bool) -> Tensor:
        if self.split == "column":
            rows = _gather_rows(rows, self.group)
        out = self.kernels.product(rows, self._fp8_weight(False, learns), tiles, self.outputs, self._dtype)
        if self.split == "row":
            out, _ = scatter_sum(out, self.group)
        return out

    def gradient_tiles(self, d_out: Tensor, tiles: Tiles | None) -> Tiles | None:
        """Returns the tiles for the output's gradient, which must be cut where those of the gathered input are."""
        if self.split != "column":
            return tiles
        ranks = self.group.size()
        tokens = d_out.shape[0]
        if tokens // ranks % BLOCK == 0:
            return None
        tiles = self.kernels.plan_tiles(d_out.new_full([ranks], tokens // ranks, dtype=torch.int32), tokens)
        return tiles._replace(table=tiles.table[: ranks * blocks_in(tokens // ranks)])

    def input_gradient(self, d_rows: Rows, tiles: Tiles | None) -> tuple[Tensor, Any]:
        """Computes the input's gradient. Also returns the collective to wait for before it is read, or None."""
        d_x = self.kernels.product(d_rows, self._fp8_weight(True), tiles, self.inputs, self._dtype)
        return scatter_sum(d_x, self.group, async_op=True) if self.split == "column" else (d_x, None)

    def gather_columns(self, columns: Columns | None) -> tuple[Columns | None, Any]:
        """Starts to gather a `column` linear's saved input. Also returns the collective to wait for, or None."""
        if self.split == "column" and columns is not None:
            return gather(columns, self.group, async_op=True)
        return columns, None

    def add_weight_gradient(self, d_columns: Columns, columns: Columns, tiles: Tiles | None) -> None:
        """Adds the weight's gradient to its fp32 sum, from the FP8 columns of the output's gradient and the input."""
        weight: Any = self.weight
        total = self._by_expert(weight.main_grad)
        self.kernels.add_weight_gradient(total, d_columns, columns, tiles, overwrites=self.gradient_is_stale)
        self.gradient_is_stale = False
        mark_gradient_added(weight)

    def weights_changed(self) -> None:
        """Drops the weight's FP8 copies."""
        self._copies.clear()

    def _by_expert(self, like_weight: Tensor) -> Tensor:
        """Views stacked experts as [E, O, I]. A dense weight stays [O, I], since every view costs the host time."""
        return like_weight.view(self._experts, self.outputs, self.inputs) if self._experts else like_weight

    def _fp8_weight(self, transposed: bool, prepares_backward: bool = False) -> Weights:
        """Returns the weight's FP8 copy. If copies are kept, the same pass can make the one that backward will need."""
        if transposed in self._copies:
            return self._copies[transposed]
        both = prepares_backward and self._keeps_weight
        made = self.kernels.quantise_weights(self._by_expert(self.weight), not transposed, transposed or both)
        if self._keeps_weight:
            self._copies |= {
                is_transposed: copy for is_transposed, copy in zip((False, True), made, strict=True) if copy
            }
        return made[transposed]

    def _shared_fp8_input(self, x: Tensor, tiles: Tiles | None, by_columns: bool) -> tuple[Rows, Columns | None]:
        """Quantises `x`, unless another linear has done so within `sharing_input`."""
        shared = _shared.get()
        _, copies, is_remade = shared if shared and shared[0] is x else (x, {}, False)
        if by_columns not in copies:
            _, columns = copies[by_columns] = self.kernels.quantise(x, tiles, True, by_columns)
            if is_remade and by_columns:
                saved_tensors.remake_in_backward(
                    [columns], lambda x: self.kernels.quantise(x, tiles, False, True)[1:], x
                )
        return copies[by_columns]


class Linear(Product):
    """A dense linear, which tensor parallelism may split."""

    def __init__(self, kernels: Kernels, spec: LinearSpec, config: K3TransformerConfig, group: ProcessGroup) -> None:
        super().__init__(kernels, own_weight(spec, config.params_dtype, group), None, config)
        self.split = spec.split if group.size() > 1 else None
        self.group = group


def linear(kernels: Kernels, spec: LinearSpec, config: K3TransformerConfig, group: ProcessGroup) -> nn.Module:
    """Makes a linear, in FP8 if its weight is marked for that."""
    return Linear(kernels, spec, config, group) if spec.fp8 else local_ops.experimental_linear(spec, config, group)


class GroupedExperts(nn.Module):
    """This rank's routed experts, as two grouped products in FP8. Only DeepGEMM needs their rows padded."""

    gathers_rows = True
    """Tells the dispatcher that `forward` takes `UnpermutedRows` as well as a tensor."""

    def __init__(self, kernels: Kernels, make: Builder, numbers: range) -> None:
        super().__init__()
        self.kernels = kernels
        self.gate_up, self.down = (
            Product(kernels, make.stacked_experts(list(chain(*by_expert))), len(numbers), make.config)
            for by_expert in zip(*map(make.expert_weights, numbers), strict=True)
        )
        self.widen = bind_gate_up(self.gate_up, self.down, make, "experts")
        layout = make.config.k3_layout
        self.down.recomputes_glu = layout.recomputes("glu")
        # DeepGEMM's product has no such epilogue, and ours needs the gate and the up branch to be whole blocks.
        if not isinstance(kernels, DeepGemms) and self.down.inputs % BLOCK == 0:
            self.gate_up.next_saves_columns = self.down.saves_glu_columns
            is_replayed = layout.recompute == "full" or layout.recomputes("experts")
            self.gate_up.packs_glu_input = "experts" in make.config.k3_quantised and not is_replayed

    def forward(self, tokens: Tensor | UnpermutedRows, counts: Tensor, weights: Tensor) -> Tensor:
        """Maps [N, width], sorted by expert, to [N, width]. counts: [E]. weights: [N], the router's."""
        tiles = self.kernels.plan_tiles(counts.to(weights.device, non_blocking=True), weights.shape[0])
        gather_gradient = None if isinstance(tokens, Tensor) else tokens.gather_gradient
        return self.down(self.widen(tokens, weights, tiles), tiles, gather_gradient=gather_gradient)


def _gather_rows(own: Rows, group: ProcessGroup) -> Rows:
    """Gathers the ranks' tokens in FP8, with their scales."""
    values = gather(own.values.view(torch.uint8), group)[0].view(own.values.dtype)
    scales = gather(own.scales, group)[0].view(group.size(), *own.scales.shape)
    return Rows(values, scales.transpose(0, 1).contiguous().flatten(1))


def _wait(collective: Any) -> None:
    if collective is not None:
        collective.wait()


class _Product(torch.autograd.Function):
    """The autograd function of a `Product` with no SiTU-GLU after it. `node` is the input `x`, or its placeholder."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, node: Tensor, module: Product, x: Input, tiles: Tiles | None,
        gather_gradient: Callable[[], Gather] | None, learns: bool,
    ) -> Tensor:  # fmt: skip
        ctx.module = module
        ctx.tiles = tiles
        ctx.gather_gradient = gather_gradient
        is_trained = learns and weight.requires_grad
        if is_trained and module.recomputes_glu and isinstance(x, FusedGlu):
            ctx.caps = x.glu.gate_cap, x.glu.up_cap
            ctx.save_for_backward(None, x.saved, x.glu.weight)
            return module.multiply(x, tiles, learns, by_columns=False)[0]
        out, columns = module.multiply(x, tiles, learns, by_columns=is_trained)
        ctx.save_for_backward(columns, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        module = ctx.module
        tiles = ctx.tiles
        is_trained = ctx.needs_input_grad[0]
        columns, glu_input, glu_weight = ctx.saved_tensors
        columns, gathering = module.gather_columns(columns)
        if module.split == "row":
            d_out, _ = gather(d_out, module.group)  # as many bytes as both FP8 forms have, in one collective
        gradient = ctx.gather_gradient() if ctx.gather_gradient else d_out
        d_rows, d_columns = module.kernels.quantise(gradient, module.gradient_tiles(d_out, tiles), True, is_trained)
        del gradient
        d_x, scattering = module.input_gradient(d_rows, tiles)
        del d_rows
        if glu_input is not None:
            glu = Glu(Gather(glu_input, None, 2 * module.inputs, d_out.dtype), glu_weight, *ctx.caps)
            _, columns = module.kernels.quantise(glu, tiles, False, True)
        _wait(gathering)
        if is_trained:
            module.add_weight_gradient(d_columns, columns, tiles)
        _wait(scattering)
        return None, d_x, None, None, None, None, None


class _GatedProduct(torch.autograd.Function):
    """The backward pass of a `Product` with a SiTU-GLU after it. `Product.forward` has done forward's work.

    Its result is the placeholder of the SiTU-GLU. So backward gets the gradient from after the SiTU-GLU, and the one
    from before it is only ever written in FP8.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, node: Tensor, glu_weight: Tensor | None, module: Product, tiles: Tiles | None,
        caps: tuple[float | None, float | None], columns: Columns | None, glu_input: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.module = module
        ctx.tiles = tiles
        ctx.caps = caps
        ctx.save_for_backward(columns, glu_input, glu_weight)
        return placeholder(node, glu_input.shape[0], module.outputs // 2)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        module = ctx.module
        tiles = ctx.tiles
        is_trained = ctx.needs_input_grad[0]
        columns, glu_input, glu_weight = ctx.saved_tensors
        columns, gathering = module.gather_columns(columns)
        glu = Glu(Gather(glu_input, None, module.outputs, d_out.dtype), glu_weight, *ctx.caps)
        d_rows, d_columns, d_glu_weight = module.kernels.quantise_glu_gradient(
            glu, d_out, module.gradient_tiles(d_out, tiles), is_trained
        )
        d_x, scattering = module.input_gradient(d_rows, tiles)
        del d_rows
        _wait(gathering)
        if is_trained:
            module.add_weight_gradient(d_columns, columns, tiles)
        _wait(scattering)
        return None, d_x, d_glu_weight, None, None, None, None, None
