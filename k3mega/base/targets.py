"""Imports what a setting names."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from k3mega.base.errors import UserError, first_line


def import_target(key: str, target: str, folders: Sequence[str], what: str = "class") -> Any:
    # Last on the path, so that a stray file never takes an installed package's place.
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{key}={target} cannot be imported: {first_line(error)}. Name a {what} of a module that is "
            "installed, or that lies in the working folder or in a --config-dir."
        ) from None


def import_extra(module: str, extra: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'{user} needs {error.name or module}. In k3mega\'s folder, run: pip install ".[{extra}]"'
        ) from None
