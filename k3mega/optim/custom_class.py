"""Builds a user's own `torch.optim.Optimizer`, and finds out by a few trial steps what it keeps and needs.

PyTorch's optimisers do not declare their state, nor whether they can work on a part of a tensor. So each rank first
tries the class on two small matrices.
"""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from k3mega.config.schema import OptimConfig
from k3mega.utils.errors import UserError, first_line
from k3mega.utils.targets import build_target, checked_class, import_target

GROUP = "group."
"""Begins the name of a piece of state that the optimiser keeps in a parameter's group, such as a count of steps."""
_TRIAL_SHAPES = ((4, 6), (8, 4))
_TRIAL_STEPS = 3
_TRIAL_LR = 1e-2


class CustomClass:
    """The optimiser class that `optim.custom` or `optim.custom_matrix` names. Making this checks its arguments."""

    def __init__(self, optim: OptimConfig, setting: str) -> None:
        self.setting = setting
        self.takes_matrices = setting == "custom_matrix"
        self._optim = optim
        self._key = f"optim.{setting}"
        self._spec = getattr(optim, setting).spec
        self.where = f"{self._key}._target_={self._spec['_target_']}"
        self._check_arguments()

    def _check_arguments(self) -> None:
        kind = import_target(f"{self._key}._target_", self._spec["_target_"])
        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
            raise UserError(f"{self.where} is not a subclass of torch.optim.Optimizer. Derive it from that.")
        for name in sorted({"lr", "weight_decay"} & self._spec.keys()):
            raise UserError(f"{self._key}.{name} cannot be set, since the class is given optim.{name}. Set that.")
        takes = inspect.signature(kind).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in takes.values())
        if self._optim.weight_decay and "weight_decay" not in takes and not takes_any:
            raise UserError(f"{self.where} takes no weight_decay. Give it that argument, or set optim.weight_decay=0.")
        checked_class(self._key, self._spec | self._given_arguments([]), torch.optim.Optimizer)

    def _given_arguments(self, groups: list[dict[str, Any]]) -> dict[str, Any]:
        decay = {"weight_decay": self._optim.weight_decay} if self._optim.weight_decay else {}
        return {"params": groups, "lr": self._optim.lr, **decay}

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Returns a new optimiser. Each group has `params`, `lr` and `weight_decay`."""
        optimiser: torch.optim.Optimizer = build_target(self._key, self._spec | self._given_arguments(groups))
        return optimiser

    def _build_trial(self, values: Iterable[Tensor]) -> torch.optim.Optimizer:
        parameters = [nn.Parameter(each.detach().clone()) for each in values]
        return self.build([{"params": parameters, "lr": _TRIAL_LR, "weight_decay": self._optim.weight_decay}])

    def example_state(self, shape: tuple[int, ...], device: torch.device) -> dict[str, Any]:
        """Returns what the optimiser keeps for a parameter of this shape once it has taken a step."""
        values, gradient = _random((2, *shape), device)
        optimiser = self._build_trial([values])
        (group,) = optimiser.param_groups
        before = {key: repr(value) for key, value in group.items() if key != "params"}
        _step(optimiser, [gradient])
        changed = [key for key, value in group.items() if key != "params" and repr(value) != before.get(key)]
        return optimiser.state[group["params"][0]] | {GROUP + key: group[key] for key in changed}

    def check_behaviour(self, device: torch.device) -> None:
        """Refuses a class whose results would depend on the layout, or that a checkpoint could not resume."""
        try:
            self._check_state(device)
            together, apart, resumed = self._trials(device)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"{self.where} fails in a trial step: {first_line(error).rstrip('.')}. {self._needs}"
            ) from None
        if not together.isfinite().all():
            raise UserError(f"{self.where} gives weights that are not finite in a trial with random gradients.")
        if not torch.allclose(together, apart, rtol=0, atol=1e-6):
            raise UserError(f"{self.where} would give results that depend on the layout. {self._needs}")
        if not torch.allclose(apart, resumed, rtol=0, atol=1e-6):
            raise UserError(f"{self.where} has state that a checkpoint would miss. Keep it in self.state[parameter].")

    @property
    def _needs(self) -> str:
        if self.takes_matrices:
            return "It must update each matrix from that matrix's own gradient and state, with no random numbers."
        return (
            "Each rank gives it flat slices of the weights, so it must update each element on its own, with no random "
            "numbers. An optimiser of whole matrices goes in optim.custom_matrix."
        )

    def _check_state(self, device: torch.device) -> None:
        shape = _TRIAL_SHAPES[0]
        for name, value in self.example_state(shape, device).items():
            if not (isinstance(name, str) and name.isascii() and "/" not in name):
                raise UserError(f"{self.where} has state named {name!r}. A checkpoint needs ASCII text with no slash.")
            if is_number(value):
                continue
            if not isinstance(value, Tensor) or value.dim() > 3 or name.startswith(GROUP):
                raise UserError(
                    f"{self.where} has the state {name}, which a checkpoint cannot hold. Keep only numbers, and in "
                    "self.state[parameter] also tensors of up to three axes."
                )
            if value.shape != shape and not self.takes_matrices:
                raise UserError(f"{self.where} has the state {name}, which is not shaped as its weight. {self._needs}")

    def _trials(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the weights after a few steps: on one rank, in pieces on several, and resumed before each step."""
        first, *steps = zip(*(_random((1 + _TRIAL_STEPS, *shape), device) for shape in _TRIAL_SHAPES), strict=True)
        together = self._build_trial(first)
        apart = [self._build_trial([piece]) for piece in self._pieces(first)]
        resumed = [self._build_trial([piece]) for piece in self._pieces(first)]
        for gradients in steps:
            _step(together, gradients)
            for index, gradient in enumerate(self._pieces(gradients)):
                _step(apart[index], [gradient])
                _step(resumed[index], [gradient])
                resumed[index] = self._resumed(resumed[index])
        return _weights([together]), _weights(apart), _weights(resumed)

    def _pieces(self, matrices: Iterable[Tensor]) -> list[Tensor]:
        if self.takes_matrices:
            return list(matrices)
        return [piece for matrix in matrices for piece in matrix.flatten().tensor_split([7])]

    def _resumed(self, old: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Returns a new optimiser of one parameter, which has only what a checkpoint would keep of the old one."""
        (old_group,) = old.param_groups
        (parameter,) = old_group["params"]
        new = self._build_trial([parameter])
        (group,) = new.param_groups
        for name in self.example_state(tuple(parameter.shape), parameter.device):
            holder, key = place_of(name, old.state[parameter], old_group)
            place_of(name, new.state[group["params"][0]], group)[0][key] = copy.deepcopy(holder[key])
        return new


def place_of(name: str, state: dict[str, Any], group: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Returns the dictionary that holds a piece of a parameter's state, and its key there."""
    return (group, name.removeprefix(GROUP)) if name.startswith(GROUP) else (state, name)


def is_number(value: object) -> bool:
    """Whether a piece of state is one number, in Python or as a tensor with no axes."""
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.dim() == 0)


def _random(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)


@torch.no_grad()
def _step(optimiser: torch.optim.Optimizer, gradients: Iterable[Tensor]) -> None:
    for parameter, gradient in zip(optimiser.param_groups[0]["params"], gradients, strict=True):
        parameter.grad = gradient.clone()
    optimiser.step()


def _weights(optimisers: list[torch.optim.Optimizer]) -> Tensor:
    return torch.cat([each.detach().flatten() for one in optimisers for each in one.param_groups[0]["params"]])


def custom_classes(optim: OptimConfig) -> dict[str, CustomClass]:
    """Returns the optimiser classes that the settings name, by the setting's name within `optim`."""
    return {name: CustomClass(optim, name) for name in ("custom", "custom_matrix") if getattr(optim, name)}
