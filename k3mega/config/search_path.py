"""Finds and reads recipes, through Hydra: those in the user's own folders first, and then k3mega's."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from k3mega.config.schema import Config
from k3mega.config.tree import as_tree, flatten
from k3mega.utils.errors import UserError

_SHIPPED = "k3mega_recipes"
_BUILT_IN = ("pkg://hydra.conf", f"pkg://{_SHIPPED}", "structured://")
EARLIER = f"pkg://{_SHIPPED}.earlier"
"""The place of the shipped files that `earlier_sizes` uses. They come just before today's, and are not the user's."""

ConfigStore.instance().store(name="k3mega_defaults", node=as_tree(Config()))


class RecipeFile(NamedTuple):
    """One of the files that a recipe is composed of."""

    name: str
    """Its name in the search path, such as `recipe/tiny`."""
    is_own: bool
    """Whether it is the user's."""
    values: dict[str, Any]
    """Its settings, by the dotted keys that overrides use."""


def shipped_options(group: str) -> list[str]:
    """Returns the options that k3mega has for a config group, such as `recipe` or `model`."""
    folder = files(_SHIPPED).joinpath(group)
    names = (entry.name for entry in folder.iterdir()) if folder.is_dir() else ()
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _is_own(uri: str) -> bool:
    return uri not in (*_BUILT_IN, EARLIER)


def _as_uri(place: str) -> str:
    if "://" in place and not place.startswith("file://"):
        return place
    return f"file://{Path(place.removeprefix('file://')).expanduser().absolute()}"


def _loader(uris: Sequence[str]) -> ConfigLoaderImpl:
    """Returns a new Hydra loader. It leaves the global one alone, which a program that calls k3mega may be using."""
    Plugins.instance()  # registers the readers of file:// and pkg://
    path = ConfigSearchPathImpl()
    for uri in uris:
        path.append("schema" if uri == _BUILT_IN[-1] else "k3mega", uri)
    return ConfigLoaderImpl(path)


@contextmanager
def _as_hydra_1_3() -> Iterator[None]:
    setting = version.VersionBase.instance()
    before = setting.version_base
    version.setbase("1.3")
    try:
        yield
    finally:
        setting.version_base = before


def _load(uris: tuple[str, ...], name: str, choices: tuple[str, ...]) -> DictConfig:
    with _as_hydra_1_3():
        tree = _loader(uris).load_configuration(name, list(choices), RunMode.RUN, from_shell=False)
    with open_dict(tree):
        del tree["hydra"]
    return tree


def _files(uris: tuple[str, ...], name: str, choices: tuple[str, ...]) -> list[RecipeFile]:
    found = []
    with _as_hydra_1_3():
        loader = _loader(uris)
        for entry in loader.compute_defaults_list(name, list(choices), RunMode.RUN).defaults:
            file = loader._load_single_config(entry, loader.repository)
            values: Any = OmegaConf.to_container(file.config)
            found.append(RecipeFile(str(entry.config_path), _is_own(file.path), flatten(values)))
    return found


@cache
def _pickled_tree(uris: tuple[str, ...], name: str, choices: tuple[str, ...]) -> bytes:
    """Keeps a tree as bytes, since each caller needs a copy, and `deepcopy` is several times as slow."""
    return pickle.dumps(_load(uris, name, choices))


_cached_files = cache(_files)


class SearchPath:
    """The places in which recipes are looked for, in order."""

    def __init__(self, places: Sequence[str] = ()) -> None:
        """Takes folders, or Hydra's `file://` and `pkg://` addresses. Search-path plugins add theirs."""
        own = tuple(_as_uri(place) for place in places if place != EARLIER)
        try:
            sources = _loader((*own, _BUILT_IN[-1])).get_sources() if own else []
            missing = [uri for uri, source in zip(own, sources, strict=False) if not source.available()]
        except ValueError as error:
            raise UserError(f"hydra.searchpath takes file:// and pkg:// addresses: {error}") from None
        if missing:
            raise UserError(
                f"{missing[0].removeprefix('file://')} is not a folder or a package. "
                "Give --config-dir or hydra.searchpath the folder that holds recipe/, model/ and so on."
            )
        uris = [*own, *(each.path for each in create_config_search_path(_BUILT_IN[1]).get_path())]
        if EARLIER in places:
            uris.insert(uris.index(_BUILT_IN[1]), EARLIER)
        self._uris = tuple(uris)
        self._own = list(filter(_is_own, uris))

    @property
    def has_own_places(self) -> bool:
        """Whether the user, or a plugin, has added to the search path."""
        return bool(self._own)

    @property
    def folders(self) -> list[str]:
        """The user's own folders in the search path."""
        return [uri.removeprefix("file://") for uri in self._own if not uri.startswith("pkg://")]

    def own_options(self, group: str) -> list[str]:
        return _loader((*self._own, _BUILT_IN[-1])).get_group_options(group) if self._own else []

    def options(self, group: str) -> list[str]:
        return sorted({*shipped_options(group), *self.own_options(group)})

    def files(self, name: str, choices: Sequence[str] = ()) -> list[RecipeFile]:
        """Returns the files that `load` has merged, in order. Later ones win."""
        return (_files if self._own else _cached_files)(self._uris, name, tuple(choices))

    def load(self, name: str, choices: Sequence[str] = ()) -> DictConfig:
        """Loads the file `name`, with all that its defaults list brings in. `choices` replace entries of that list."""
        try:
            if self._own:  # the user's own files may change between two calls
                return _load(self._uris, name, tuple(choices))
            return pickle.loads(_pickled_tree(self._uris, name, tuple(choices)))
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
            wanted = " ".join(choices).replace("@_global_", "") or name.replace("/", "=", 1)
            cause = " ".join(str(error).partition("\nConfig search path")[0].split())[:500]
            raise UserError(f"The YAML of {wanted} cannot be read: {cause}") from None
