"""From Hydra overrides to a checked `Config`. No other module knows Hydra."""

import difflib
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from k3mega.base.errors import UserError, first_line
from k3mega.config import ablations
from k3mega.config.model import ModelConfig
from k3mega.config.schema import Config
from k3mega.config.settings import Settings
from k3mega.config.tree import as_tree, describe_settings

GROUPS = ("recipe", "model", "optim", "curriculum", "cluster")
_PATHS = re.compile(r"\+*(run\.dir|data\.(sources\.[^.]+\.)?path|data\.tokenizer|init\.from)")
_NAME = "NAME"
_RECIPES = "k3mega_recipes"

ConfigStore.instance().store(name="k3mega_defaults", node=as_tree(Config()))


def options(group: str) -> list[str]:
    names = (entry.name for entry in files(_RECIPES).joinpath(group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def compose(overrides: Sequence[str], architecture: ModelConfig | None = None, **inherited: Settings) -> Config:
    """`architecture` takes the place of the recipe's model, and `inherited` of other groups. Overrides apply on top."""
    parsed = [_parse(text) for text in overrides]
    lines = [line for override in parsed if (line := _checked(override, architecture is not None))]
    named = _ablations_in(parsed)
    try:
        with hydra.initialize_config_module(_RECIPES, version_base="1.3"):
            tree = hydra.compose("config", lines)
        for group, settings in (inherited | ({"model": architecture} if architecture else {})).items():
            tree[group] = as_tree(settings)
            for override in parsed:
                if override.key_or_group.startswith(f"{group}."):
                    OmegaConf.update(tree, override.key_or_group, override.value(), force_add=True)
        tree.ablation = named
        config = baseline = _validated(tree)
        if named:
            for key, value in ablations.combined(named).items():
                OmegaConf.update(tree, key, value)
            config = _validated(tree)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(f"The overrides cannot be applied: {first_line(error)}") from None
    except ValidationError as error:
        raise UserError(explain(error)) from None
    for override in parsed:
        _check_it_applies(override.key_or_group, config)
    if named and architecture is None:  # weights may come from a run that had the same ablation
        ablations.check_each_has_an_effect(baseline)
    return config


def _validated(tree: Any) -> Config:
    return Config.model_validate(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))


def _ablations_in(overrides: list[Override]) -> list[str]:
    """Unlike Hydra's own groups they apply last, so that a sweep can set a block size and also ablate the blocks."""
    values = [override.value() for override in overrides if override.key_or_group == "ablation"]
    if len(values) > 1:
        raise UserError("ablation= is given twice. To combine ablations, write ablation=[NAME,NAME].")
    names = {str(name) for value in values for name in (value if isinstance(value, list) else [value])}
    for name in sorted(names - set(options("ablation"))):
        raise UserError(f"There is no ablation={name}. Choose from: {', '.join(options('ablation'))}.")
    return sorted(names - {"none"})


def expand_sweep(overrides: Sequence[str]) -> list[list[tuple[str, bool]]]:
    """Hydra's multirun: for each job its overrides, each marked with whether it varies between jobs."""
    parsed = [_parse(text, sweep=True) for text in overrides]
    for override in parsed:
        if override.is_sweep_override() and not override.is_discrete_sweep():
            raise UserError(f"{override.input_line} has no list of values to sweep. Write key=a,b,c.")
    swept = {override.get_key_element() for override in parsed if override.is_sweep_override()}
    (jobs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    return [[(text, text.partition("=")[0] in swept) for text in job] for job in jobs]


def quoted(key: str, value: str) -> str:
    """An override whose value is taken literally."""
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def explain(error: ValidationError) -> str:
    lines = []
    for problem in error.errors():
        if problem["type"] == "value_error":
            lines.append(str(problem["ctx"]["error"]))
        else:
            key = ".".join(part for part in problem["loc"] if isinstance(part, str))
            if problem["type"] == "missing":
                lines.append(f"{key} has no value. Give it one, or check the spelling of the name before it.")
            elif problem["type"] == "extra_forbidden":
                lines.append(_no_such_setting(key))
            else:
                lines.append(f"{key}={problem['input']!r} is not allowed. {problem['msg']}.")
    return "\n".join(lines)


def _parse(text: str, sweep: bool = False) -> Override:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"'{text}' is not an override. Write key=value, such as optim.lr=1e-3.")
    is_path = _PATHS.fullmatch(key)
    if is_path and not value:
        raise UserError(f"{key} is empty. Give it a path, or leave it out.")
    # Paths hold characters that Hydra's grammar reserves.
    if is_path and value != "null" and not re.match("['\"]", value) and not (sweep and "," in value):
        text = quoted(key, value)
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        raise UserError(f"Hydra cannot parse '{text}'. Quote the value: \"{key}='...'\".") from None


def _no_such_setting(key: str) -> str:
    known = [*(setting.key for setting in describe_settings(Config)), *GROUPS]
    same_ending = [name for name in known if name.endswith("." + key.rpartition(".")[2]) and _NAME not in name]
    close = difflib.get_close_matches(key, known, 1, 0.8) or same_ending[:3] or difflib.get_close_matches(key, known, 2)
    hint = f"Did you mean {' or '.join(close)}?" if close else "`k3mega train --cfg job` lists them all."
    return f"There is no setting {key}. {hint}"


def _checked(override: Override, fixed_architecture: bool) -> str | None:
    """The override as Hydra should see it, if at all."""
    key, line = override.key_or_group, str(override.input_line)
    if override.is_sweep_override():
        raise UserError(f"{line} has several values. Add -m to train with each, or write a list as [a,b].")
    if key == "ablation":
        if override.is_delete():
            raise UserError(f"{line} has nothing to delete. Leave it out, or write ablation=none.")
        return None
    if key in GROUPS:
        if key == "model" and fixed_architecture:
            raise UserError(f"{line} cannot apply: the architecture comes with the weights. Remove it.")
        if override.value() not in options(key):
            raise UserError(f"There is no {line}. Choose from: {', '.join(options(key))}.")
        return line
    words = key.split(".")
    for setting in describe_settings(Config):
        known = setting.key.split(".")
        if len(words) <= len(known) and all(
            theirs in (ours, _NAME) for ours, theirs in zip(words, known, strict=False)
        ):
            # Users name their own sources and phases, and should not need Hydra's `+` to add one.
            return line if _NAME not in known or override.is_delete() else "++" + line.lstrip("+")
    raise UserError(_no_such_setting(key))


def _check_it_applies(key: str, config: Config) -> None:
    """Refuses an override that would be ignored."""
    group, *rest = key.split(".")
    phases = config.curriculum.phases
    if group == "curriculum" and rest and rest[0] != "phases" and phases:
        raise UserError(
            f"{key} has no effect, since this curriculum has phases ({', '.join(phases)}). "
            f"Set curriculum.phases.{next(iter(phases))}.{rest[0]}, or choose curriculum=constant."
        )
    if (group == "fp8_recipe" or (group == "quantise" and config.quantise)) and config.precision != "fp8":
        raise UserError(f"{group} has no effect without precision=fp8. Add that, or remove it.")
    if group == "parallel" and rest[:1] == ["phases"] and rest[1:] and rest[1] not in phases:
        raise UserError(f"{key} names no phase of the curriculum. It has: {', '.join(phases) or 'none'}.")
