"""From Hydra overrides to a checked `Config`."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, get_args

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from k3mega.config import ablations
from k3mega.config.effects import replaced_by_classes
from k3mega.config.method_defaults import Training, method_defaults
from k3mega.config.method_traits import METHOD_GROUPS, methods_where, traits_of
from k3mega.config.model import ModelConfig
from k3mega.config.rl import Kind
from k3mega.config.scale import SCALE, TOKENS_PER_PARAMETER, apply_scale, apply_tokens_per_parameter
from k3mega.config.schema import Config, OptimConfig
from k3mega.config.search_path import RecipeFile, SearchPath
from k3mega.config.settings import Settings
from k3mega.config.target import targets_in
from k3mega.config.tree import as_tree, describe_settings, flatten, literal
from k3mega.utils.errors import UserError, first_line
from k3mega.utils.targets import add_module_folders

GROUPS = ("recipe", "model", "optim", "curriculum", "cluster")
"""The groups of which every run has one option. Each other section of the settings can be a group of the user's."""
SEARCH_PATH = "hydra.searchpath"
_FREE_FORM = ("source", "objective", "callbacks")
_SECTIONS = [name for name, field in Config.model_fields.items() if isinstance(field.default, Settings)]
_PATHS = re.compile(
    r"\+*(run\.dir|data\.(sources\.[^.]+\.)?path|data\.tokenizer|init\.from|eval\.task_dir"
    r"|env\.(mix\.[^.]+\.)?(tasks|budgets|sandbox\.images)|distill\.teachers\.[^.]+\.from)"
)
_NAME = "NAME"
_LONGEST = 1 << 17
_DEEPEST = 32
_MOST_JOBS = 10_000


def compose(
    overrides: Sequence[str],
    architecture: ModelConfig | None = None,
    stored: Config | None = None,
    *,
    with_method_defaults: bool = True,
    began_with: Mapping[str, Any] | None = None,
    **inherited: Settings,
) -> Config:
    """Composes and validates a run's settings.

    Later values win: the defaults, the groups, the recipe, the user's own groups, the overrides, the ablations.
    `model.scale` replaces the sizes that were set before it in that order.

    `stored` takes the place of all before the overrides, `architecture` of the model, and `inherited` of other groups.
    The method's defaults replace values that were meant for another kind of training. For a run that is under way,
    `began_with` has the values that stand in for those defaults.
    """
    search = search_path(overrides)
    parsed = [override for override in map(_parse, overrides) if override.key_or_group != SEARCH_PATH]
    parsed = [_spelt_out(override, search) for override in parsed]
    choices = [override for override in parsed if _is_a_choice(override)]
    values = [_checked(override) for override in parsed if not _is_a_choice(override)]
    for choice in choices:
        _check_choice(choice, search, architecture is not None, stored is not None)
    try:
        tree = OmegaConf.create(literal(as_tree(stored))) if stored else _chosen(choices, search)
        OmegaConf.set_struct(tree, True)
        recipe = Training.of(tree)
        ConfigLoaderImpl._apply_overrides_to_config(values, tree)
        if with_method_defaults and not stored:
            for key, value in _method_defaults(tree, recipe, choices, values, search).items():
                OmegaConf.update(tree, key, began_with[key] if began_with else value)
        chosen_by_user = {choice.key_or_group for choice in choices} - set(GROUPS)
        for group, settings in (inherited | ({"model": architecture} if architecture else {})).items():
            if group in chosen_by_user:
                continue
            tree[group] = literal(as_tree(settings))
            for override in values:
                if override.key_or_group.startswith(f"{group}."):
                    OmegaConf.update(tree, override.key_or_group, override.value(), force_add=True)
        keys = {override.key_or_group for override in values}
        given = set(flatten({override.key_or_group: override.value() for override in values}))
        fixed = architecture or (stored.model if stored else None)
        is_resized = _apply_scale(tree, given, fixed, choices, search)
        if apply_tokens_per_parameter(tree, given, is_resolved=stored is not None and not is_resized):
            keys.add("curriculum.tokens")
        if "curriculum.tokens" in keys and "data.epochs" not in keys:
            tree.data.epochs = None  # the user's budget wins over a recipe's
        if traits_of(tree.method).runs_episodes:
            _count_steps_as_tokens(tree, keys)
        if traits_of(tree.method).is_post_training and not stored:
            # Batches of conversations differ far more than those of text, and the hardest would be the ones skipped.
            for name in ("loss_spike", "grad_spike"):
                if f"optim.{name}" not in keys and tree.optim[name] == getattr(OptimConfig(), name):
                    tree.optim[name] = None
        named = {} if stored else _ablations_in(choices, tree, search)
        config = baseline = _validated(tree)
        if named:
            for key, value in ablations.combined(named).items():
                if key in (SCALE, TOKENS_PER_PARAMETER):
                    raise UserError(f"An ablation cannot set {key}, which applies before it. Use a plain override.")
                OmegaConf.update(tree, key, value, force_add=True)
            config = _validated(tree)
    except (HydraException, OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"The overrides cannot be applied: {first_line(error)}") from None
    except ValidationError as error:
        raise UserError(explain(error)) from None
    for override in values:
        _check_it_applies(override.key_or_group, config)
    if named and architecture is None:  # weights may come from a run that had the same ablation
        ablations.check_each_has_an_effect(baseline, named)
    if any(targets_in(config)):
        add_module_folders([*search.folders, *config.run.module_dirs, str(Path.cwd())])
    return config


def _apply_scale(
    tree: DictConfig, given: set[str], fixed: ModelConfig | None, choices: list[Override], search: SearchPath
) -> bool:
    """Applies `model.scale` to the sizes that neither the command line nor the same or a later file has set.

    `fixed` is the architecture of a stored run or model, whose sizes stay unless the command line gives another scale.
    It returns whether the sizes were set anew.
    """
    if SCALE in given:
        return apply_scale(tree, given, fixed)
    if fixed or tree.model.scale is None:
        return False
    files = search.files("k3mega", _hydra_choices(choices))
    files = [*files, *(file for name in _named_files(choices, search) for file in search.files(name))]
    place = max(index for index, file in enumerate(files) if SCALE in file.values)
    return apply_scale(tree, given.union(*(file.values for file in files[place:])))


def _spelt_out(override: Override, search: SearchPath) -> Override:
    """Rewrites `env=terminal` as `env.kind=terminal`, unless the user has a file of that name."""
    if override.key_or_group != "env" or override.is_sweep_override() or not isinstance(name := override.value(), str):
        return override
    if name not in (*search.options("env"), *get_args(Kind)):
        raise UserError(
            f"There is no env={name}. Choose from: {', '.join([*get_args(Kind), *search.options('env')])}. "
            "Your own class is env._target_=module.Class."
        )
    return override if name in search.options("env") else _parse(f"env.kind={name}")


def _count_steps_as_tokens(tree: DictConfig, keys: set[str]) -> None:
    """Sets `curriculum.tokens` from `rl.steps`. An update counts as one batch, however many tokens it has."""
    if tree.curriculum.phases or "curriculum.tokens" in keys:
        if "rl.steps" in keys and tree.rl.steps is not None:
            raise UserError("rl.steps and the curriculum's tokens both set the run's length. Remove one of them.")
        tree.rl.steps = None
    elif isinstance(tree.rl.steps, int) and isinstance(tree.curriculum.batch_tokens, int) and tree.rl.steps > 0:
        tree.curriculum.tokens = tree.rl.steps * tree.curriculum.batch_tokens


def search_path(overrides: Sequence[str]) -> SearchPath:
    """Returns the folders in which recipes are looked for. Each `hydra.searchpath` adds to those before it."""
    places = []
    for override in (_parse(text) for text in overrides if key_of(text) == SEARCH_PATH):
        value = None if override.is_sweep_override() else override.value()
        if not isinstance(value, list) or not all(isinstance(place, str) for place in value):
            raise UserError(f"{override.input_line} is not a list of folders. Write {SEARCH_PATH}=[file://DIR].")
        places += value
    return SearchPath(places)


def key_of(override: str) -> str:
    """Returns the setting that an override names."""
    return override.lstrip("+~").partition("=")[0]


def chooses_an_option(overrides: Sequence[str]) -> bool:
    """Returns whether any of the overrides chooses a recipe, or an option of another group."""
    return any(_is_a_choice(_parse(text)) for text in overrides)


def _is_a_choice(override: Override) -> bool:
    """Returns whether an override chooses a group's option, and not a setting's value."""
    key = override.key_or_group
    line = override.input_line
    if override.is_sweep_override():
        raise UserError(f"{line} has several values. Add -m to train with each, or write a list as [a,b].")
    return key in (*GROUPS, "ablation") or (key in (*_SECTIONS, *_FREE_FORM) and isinstance(override.value(), str))


def _check_choice(choice: Override, search: SearchPath, fixed_architecture: bool, resumes: bool) -> None:
    key = choice.key_or_group
    line = choice.input_line
    if resumes:
        raise UserError(f"{line} cannot go with --resume, which takes the run's own settings. Override single ones.")
    if key == "model" and fixed_architecture:
        raise UserError(f"{line} cannot apply: the architecture comes with the weights. Remove it.")
    if choice.is_delete():
        raise UserError(f"{line} has nothing to delete. Leave it out, or choose another {key}.")
    if key != "ablation" and choice.value() not in (options := search.options(key)):
        others = f"Choose from: {', '.join(options)}. " if options else ""
        raise UserError(f"There is no {line}. {others}Your own is DIR/{key}/NAME.yaml, with --config-dir DIR.")


def _hydra_choices(choices: list[Override]) -> list[str]:
    lines = [str(choice.input_line).lstrip("+") for choice in choices if choice.key_or_group in GROUPS]
    return [re.sub("^recipe=", "recipe@_global_=", line) for line in lines]


def _named_files(choices: list[Override], search: SearchPath) -> list[str]:
    """Returns the user's own files that the command line names, apart from recipes and ablations."""
    options = {choice.key_or_group: choice.value() for choice in choices}
    return [
        f"{group}/{option}"
        for group, option in options.items()
        if group not in ("recipe", "ablation") and option in search.own_options(group)
    ]


def _chosen(choices: list[Override], search: SearchPath) -> DictConfig:
    """Loads the recipe and the groups' options that the command line chooses."""
    tree = search.load("k3mega", _hydra_choices(choices))
    # A recipe's values would otherwise silently win over those of a file that the user has named.
    for name in _named_files(choices, search):
        with open_dict(tree):
            tree.merge_with(search.load(name))
    return tree


def _method_defaults(
    tree: DictConfig, recipe: Training, choices: list[Override], values: list[Override], search: SearchPath
) -> dict[str, Any]:
    files = cache(lambda: search.files("k3mega", _hydra_choices(choices)))

    def file_of(key: str) -> RecipeFile:
        return next(file for file in reversed(files()) if key in file.values)

    given = {override.key_or_group for override in values}
    given |= {key for name in _named_files(choices, search) for file in search.files(name) for key in file.values}
    return method_defaults(tree, recipe, file_of, given)


def _validated(tree: Any) -> Config:
    return Config.model_validate(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))


def _ablations_in(choices: list[Override], tree: DictConfig, search: SearchPath) -> ablations.Ablations:
    """Returns the settings of each ablation that the run names.

    Unlike Hydra's own groups they apply last, so that a sweep can set a block size and also ablate the blocks.
    """
    values = [choice.value() for choice in choices if choice.key_or_group == "ablation"]
    if len(values) > 1:
        raise UserError("ablation= is given twice. To combine ablations, write ablation=[NAME,NAME].")
    value: Any = values[0] if values else tree.ablation
    names = sorted(set(map(str, value if isinstance(value, list) or OmegaConf.is_list(value) else [value])) - {"none"})
    tree.ablation = names
    return {name: ablations.settings_of(name, search) for name in names}


def expand_sweep(overrides: Sequence[str]) -> list[list[tuple[str, bool]]]:
    """Expands Hydra's multirun into each job's overrides, each marked with whether it varies between jobs."""
    parsed = [_parse(text, sweep=True) for text in overrides]
    for override in parsed:
        if override.is_sweep_override() and not override.is_discrete_sweep():
            raise UserError(f"{override.input_line} has no list of values to sweep. Write key=a,b,c.")
    sweeps = (override.sweep_string_iterator() for override in parsed if override.is_sweep_override())
    if math.prod(len(list(islice(values, _MOST_JOBS + 1))) for values in sweeps) > _MOST_JOBS:
        raise UserError(f"The sweep is over the limit of {_MOST_JOBS:,} runs. Give fewer values.")
    swept = {override.get_key_element() for override in parsed if override.is_sweep_override()}
    (jobs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    return [[(text, text.partition("=")[0] in swept) for text in job] for job in jobs]


def quoted(key: str, value: str | list[str]) -> str:
    """Returns an override whose value is taken literally."""
    texts = [QuotedString(text, Quote.single).with_quotes() for text in ([value] if isinstance(value, str) else value)]
    return f"{key}={texts[0]}" if isinstance(value, str) else f"{key}=[{','.join(texts)}]"


def explain(error: ValidationError) -> str:
    """Turns pydantic's errors into one line of advice for each wrong setting."""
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
                lines.append(f"{key}={problem['input']!r:.200} is not allowed. {problem['msg']}.")
    return "\n".join(lines)


@cache
def _parse(text: str, sweep: bool = False) -> Override:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"'{text}' is not an override. Write key=value, such as optim.lr=1e-3.")
    is_path = _PATHS.fullmatch(key)
    depths = accumulate(1 if letter in "([{" else -1 for letter in text if letter in "([{}])")
    if len(text) > _LONGEST or key.count(".") > _DEEPEST or (not is_path and max(depths, default=0) > _DEEPEST):
        raise UserError(f"{key[:60]} is over the limit of {_LONGEST:,} characters, or of {_DEEPEST} levels of nesting.")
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
    known = [*(setting.key for setting in describe_settings(Config) if "parent" not in setting.key), *GROUPS]
    same_ending = [name for name in known if name.endswith("." + key.rpartition(".")[2]) and _NAME not in name]
    close = difflib.get_close_matches(key, known, 1, 0.8) or same_ending[:3] or difflib.get_close_matches(key, known, 2)
    hint = f"Did you mean {' or '.join(close)}?" if close else "`k3mega train --cfg job` lists them all."
    return f"There is no setting {key}. {hint}"


@cache
def _setting_keys() -> list[list[str]]:
    """Returns the parts of each setting's key. A class's arguments may have any names, to any depth."""
    return [
        setting.key.split(".") + ([_NAME] * _DEEPEST if setting.takes_a_class else [])
        for setting in describe_settings(Config)
    ]


def _checked(override: Override) -> Override:
    """Refuses an override of an unknown setting, and returns the others as Hydra should see them."""
    parts = override.key_or_group.split(".")
    if parts == ["callbacks"] and isinstance(override.value(), list):
        raise UserError("Each callback needs a name of its own. Write callbacks.NAME._target_=module.Class.")
    for known in [[parts[0], *[_NAME] * len(parts)]] if parts[0] in _FREE_FORM else _setting_keys():
        if len(parts) <= len(known) and all(
            theirs in (ours, _NAME) for ours, theirs in zip(parts, known, strict=False)
        ):
            # Users name their own datasets, phases and arguments, and should not need Hydra's `+` to add one.
            is_named = _NAME in known and not override.is_delete()
            return _parse("++" + str(override.input_line).lstrip("+")) if is_named else override
    raise UserError(_no_such_setting(override.key_or_group))


def _check_it_applies(key: str, config: Config) -> None:
    """Refuses an override that would be ignored."""
    group, *rest = key.split(".")
    phases = config.curriculum.phases
    if group == "curriculum" and rest and rest[0] != "phases" and key != TOKENS_PER_PARAMETER and phases:
        raise UserError(
            f"{key} has no effect, since this curriculum has phases ({', '.join(phases)}). "
            f"Set curriculum.phases.{next(iter(phases))}.{rest[0]}, or choose curriculum=constant."
        )
    if (group == "fp8_recipe" or (group == "quantise" and config.quantise)) and config.precision != "fp8":
        raise UserError(f"{group} has no effect without precision=fp8. Add that, or remove it.")
    if key in replaced_by_classes(config):
        raise UserError(f"{key} has no effect, since a class of your own replaces that part. Give it arguments.")
    if key in ("curriculum.tokens", TOKENS_PER_PARAMETER) and config.data.epochs:
        raise UserError(f"{key} and data.epochs both set the run's length. Remove one of them.")
    if group == "lora" and rest != ["rank"] and not config.lora.rank:
        raise UserError(f"{key} has no effect without lora.rank. Add that, or remove it.")
    if group in METHOD_GROUPS and group not in config.method_traits.groups:
        methods = methods_where(lambda traits: group in traits.groups)
        raise UserError(f"{key} has no effect without {methods}. Add such a method, or remove it.")
    if key.startswith("init.parent"):
        raise UserError(f"{key} is recorded by k3mega, and cannot be set. Name the parent with init.from=.")
    if key == "init.cooldown_shape" and not config.init.cooldown_tokens:
        raise UserError("init.cooldown_shape has no effect without init.cooldown_tokens. Add that, or remove it.")
    if group == "parallel" and rest[:1] == ["phases"] and rest[1:] and rest[1] not in phases:
        raise UserError(f"{key} names no phase of the curriculum. It has: {', '.join(phases) or 'none'}.")
