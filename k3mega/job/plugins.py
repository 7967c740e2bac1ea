"""The user's own source, objective and callbacks: objects given to the API, or classes that a `_target_` names.

Only training comes here.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from k3mega.batch.source import BatchSource
from k3mega.config.schema import Config
from k3mega.config.target import targets_in
from k3mega.methods.lookup import method_of
from k3mega.objectives.objective import Objective
from k3mega.train.callback import Callback
from k3mega.utils.errors import UserError
from k3mega.utils.targets import build_target, checked_class

_BUILT_IN_STATES = ("Epochs", "SkipStreak")


@dataclass(frozen=True)
class Plugin[T]:
    """A batch source, an objective or a callback that is not built yet, with the name that checkpoints record."""

    name: str | None
    build: Callable[[], T] | None
    """Builds the part, on each rank and once for each phase. It is None for a part that the method builds."""
    first_rank_only: bool = False


@dataclass(frozen=True)
class Plugins:
    """The parts of a run that differ from those of plain pre-training."""

    source: Plugin[BatchSource] | None = None
    objective: Plugin[Objective] | None = None
    callbacks: tuple[Plugin[Callback], ...] = ()

    def names(self) -> dict[str, Any]:
        return {"source": self.source and self.source.name, "objective": self.objective and self.objective.name}


def _itself[T](part: T) -> T:
    return part


def _of_object(argument: str, part: Any, base: type) -> Plugin[Any]:
    if not isinstance(part, base):
        found = f"the class {part.__name__}" if isinstance(part, type) else f"a {type(part).__name__}"
        raise UserError(f"`{argument}` takes an instance of k3mega.api.{base.__name__}, and was given {found}.")
    return _plugin(part, type(part), partial(_itself, part))


def _plugin(described: Any, kind: type, build: Callable[[], Any], key: str | None = None) -> Plugin[Any]:
    if issubclass(kind, Callback):
        return Plugin(key or described.name, build, described.first_rank_only)
    return Plugin(described.name or kind.__name__, build)


def of_objects(source: BatchSource | None, objective: Objective | None, callbacks: Iterable[Callback]) -> Plugins:
    """Checks the objects that were given to `k3mega.api.train`, and wraps them as plugins."""
    if not isinstance(callbacks, Iterable):
        raise UserError("`callbacks` takes a list, such as [MyCallback()].")
    return Plugins(
        None if source is None else _of_object("source", source, BatchSource),
        None if objective is None else _of_object("objective", objective, Objective),
        tuple(_of_object("callbacks", callback, Callback) for callback in callbacks),
    )


def with_module_dirs(config: Config, config_dirs: list[str]) -> Config:
    """Records where the user's modules may be, so that `--resume` finds their classes from any folder."""
    runs_environments = config.method_traits.runs_episodes
    if not (config.source or config.objective or config.callbacks or any(targets_in(config)) or runs_environments):
        return config
    folders = tuple(dict.fromkeys([*config_dirs, *config.run.module_dirs, str(Path.cwd())]))
    return config.model_copy(update={"run": config.run.model_copy(update={"module_dirs": folders})})


def _of_target(key: str, spec: dict[str, Any], base: type, folders: tuple[str, ...]) -> Plugin[Any]:
    kind: type = checked_class(key, spec, base, folders)
    return _plugin(kind, kind, partial(build_target, key, spec, folders), key.partition(".")[2])


def find_plugins(config: Config, given: Plugins) -> Plugins:
    """Combines the plugins that the settings name, the objects `given`, and the method's own parts."""
    folders = config.run.module_dirs
    single = {}
    for key, base in (("source", BatchSource), ("objective", Objective)):
        spec = getattr(config, key)
        own = getattr(given, key)
        if spec and own:
            raise UserError(f"The {key} is given both as an object and by {key}._target_. Remove one.")
        if own and config.run.dir is None:
            raise UserError(
                f"A default run folder follows from settings, and cannot tell one {key} from another. Add run.dir=."
            )
        single[key] = _of_target(key, spec, base, folders) if spec else own
    method = method_of(config)
    if method.source_name:
        if single["source"]:
            raise UserError(f"method={config.method} makes its own batches. Remove the source.")
        single["source"] = Plugin(method.source_name, None)
    if method.objective_name and not single["objective"]:
        single["objective"] = Plugin(method.objective_name, None)
    named = (_of_target(f"callbacks.{name}", spec, Callback, folders) for name, spec in config.callbacks.items())
    callbacks = (*named, *given.callbacks)
    for name, count in Counter([*_BUILT_IN_STATES, *(each.name for each in callbacks if each.name)]).items():
        if count > 1:
            raise UserError(f"Two callbacks would save their states under the name {name}. Give yours another.")
    return Plugins(single["source"], single["objective"], callbacks)
