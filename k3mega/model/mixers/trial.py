"""Tries a user's mixer on a few made-up documents, and refuses one that sees later tokens or other documents.

Such a mixer would train without an error, and to a lower loss than any correct one. The trial replaces some tokens'
inputs, and looks for a change in the outputs that must not depend on them.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from k3mega.config.model import OWN_MIXER, ModelConfig
from k3mega.model.mixers.build import checked_module
from k3mega.model.mixers.trial_builder import NotPublicError, TrialBuilder, describe
from k3mega.model.trial import trial
from k3mega.model_description.mixer import Mixer
from k3mega.model_description.mixers import describe_mixer
from k3mega.parallel.packing import Packing, unsplit_packing
from k3mega.utils.errors import UserError

# The change in a token's output, as a share of a typical output's length, that rounding may explain. It is not 0,
# since an FFT or a running sum over the whole row carries rounding errors from token to token.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 2e-2}
_NEW_INPUT_SCALE = 2  # so that a statistic over many tokens, such as their variance, changes too


def check_mixer_on_cpu(model: ModelConfig, seq_len: int, precision: str | None) -> str | None:
    """Runs `check_mixer` before any rank starts. Asking for a GPU would start CUDA, so no `precision` means fp32."""
    dtype = torch.float32 if precision in (None, "fp32") else torch.bfloat16
    return check_mixer(model, seq_len, dtype, torch.device("cpu"))


def check_mixer(model: ModelConfig, seq_len: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Tries the first layer that has the user's mixer. Returns a notice if the trial could not judge it."""
    assert model.mixer
    where = describe_mixer(model, OWN_MIXER)
    # The trial builds its own instance, in case a mixer keeps state.
    mixer = model.mixer.build("model.mixer", Mixer)  # type: ignore[type-abstract]
    if mixer.needs_gpu and device.type == "cpu":
        return None
    tokens = min(mixer.trial_tokens, seq_len)
    unchecked = f"Warning: {where} was not checked for seeing later tokens or other documents, since"
    advice = "If it runs only on a GPU, give its Mixer `needs_gpu = True`." if device.type == "cpu" else ""

    def build() -> nn.Module:
        make = TrialBuilder(model, model.layers_with(OWN_MIXER)[0], dtype)
        return checked_module(mixer, make, model, where).to(device)

    with trial(type(mixer), f"{where} fails in a trial on {tokens} tokens", advice):
        try:
            probe = _Probe(where, build(), _documents(tokens, device), model.hidden_size, dtype)
        except NotPublicError as error:
            return f"{unchecked} it uses make.{error}, which is not public."
        probe.check_repeatable(build())
        probe.check_other_documents()
        probe.check_later_tokens()
    return None if probe.all_finite else f"{unchecked} its output is not finite with the trial's random weights."


def _documents(tokens: int, device: torch.device) -> Packing:
    """Packs four documents: a short one, one of a single token, a long one, and another short one."""
    second = tokens // 7 + 1
    edges = np.unique([0, second, second + 1, tokens - tokens // 9, tokens])
    return unsplit_packing(np.diff(edges[edges <= tokens]), device)


class _Probe:
    """Runs a module on random inputs, and compares its outputs with those after some inputs are replaced."""

    def __init__(self, where: str, module: nn.Module, packing: Packing, hidden: int, dtype: torch.dtype) -> None:
        self._where = where
        self._module = module
        self._packing = packing
        self._positions = packing.host_positions
        self._documents = np.repeat(np.arange(len(packing.lengths)), packing.lengths)
        generator = torch.Generator().manual_seed(0)
        inputs, new_inputs = torch.randn(2, len(self._positions), hidden, generator=generator).to(packing.device, dtype)
        self._inputs = inputs
        self._new_inputs = _NEW_INPUT_SCALE * new_inputs
        self.all_finite = True
        self._outputs = self._run(module, inputs)
        self._allowed = _TOLERANCE[dtype] * self._outputs.norm(dim=1).nanmedian()

    def check_repeatable(self, rebuilt: nn.Module) -> None:
        """Refuses a module whose output differs in a second call, or from that of `rebuilt`, with the same weights."""
        if self._changed(self._module, self._inputs).any():
            raise UserError(
                f"{self._where} gives different outputs in two calls with the same input. Recomputation runs `forward` "
                "twice, so it must keep no state and draw no random numbers, as dropout does."
            )
        if self._changed(rebuilt, self._inputs).any():
            raise UserError(
                f"{self._where} gives different outputs each time that its module is built, so a checkpoint would not "
                "restore it. Draw a random constant from a torch.Generator with a fixed seed."
            )

    def check_other_documents(self) -> None:
        """Refuses a module whose output depends on other documents.

        It replaces every second document, and then the others. So each pair of neighbours is tried both ways.
        """
        for parity in (0, 1):
            if token := self._first_affected(self._documents % 2 == parity):
                raise UserError(
                    f"{self._where} sees other documents: the output at {token} changed when only other documents "
                    "did. Its losses would mean nothing. Mask with packing.positions, or split by packing.lengths."
                )

    def check_later_tokens(self) -> None:
        """Refuses a module whose output depends on later tokens."""
        for replaced in self._document_ends():
            if token := self._first_affected(replaced):
                raise UserError(
                    f"{self._where} sees later tokens: the output at {token} changed when only later tokens did. It "
                    "could read the tokens that it must predict. Look for a missing causal mask, a centred "
                    "convolution, or a mean or norm over tokens."
                )

    def _document_ends(self) -> Iterator[np.ndarray]:
        """Yields masks [T] of each document's tokens from some place on.

        A module that works in blocks may leak within a block or across its edge. So the places are both odd and
        powers of two, and the blocks may be counted from the start of the document or of the row.
        """
        edge = 1 << (len(self._positions) // 2).bit_length() >> 1
        for position in (1, edge // 2 + 3, edge):
            yield self._positions >= position
        yield np.arange(len(self._positions)) >= edge

    def _first_affected(self, replaced: np.ndarray) -> str | None:
        """Replaces the inputs in the mask [T], and describes the first other token whose output changes."""
        mask = torch.from_numpy(replaced).to(self._inputs.device)[:, None]
        affected = self._changed(self._module, torch.where(mask, self._new_inputs, self._inputs)) & ~replaced
        if not affected.any():
            return None
        token = affected.argmax()
        lengths = self._packing.lengths.tolist()
        return f"position {self._positions[token]} of document {self._documents[token]} (of lengths {lengths})"

    def _changed(self, module: nn.Module, inputs: Tensor) -> np.ndarray:
        """Returns whether each token's output differs from its first by more than rounding, [T]."""
        change = (self._run(module, inputs) - self._outputs).norm(dim=1)
        return ((change > self._allowed) & change.isfinite()).cpu().numpy()

    def _run(self, module: nn.Module, inputs: Tensor) -> Tensor:
        out = module(inputs.clone(), self._packing)
        if not isinstance(out, Tensor) or (out.shape, out.dtype) != (inputs.shape, inputs.dtype):
            found = describe(out) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise UserError(f"{self._where} returns {found} from `forward`. Return {describe(inputs)}, as `x` is.")
        self.all_finite &= bool(out.isfinite().all())
        return out.to(torch.float32, copy=True)
