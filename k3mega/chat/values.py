"""Reads the values of a record. Lists, objects, numbers and flags may all come as text, as they must in CSV."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from k3mega.chat.conversation import BadConversationError

NUMPY_LIST = re.compile(r"\[('[^']*'|\"[^\"]*\")(\s+('[^']*'|\"[^\"]*\"))+\]")
_PRINTED_LINE = re.compile(r"""b(['"]).*\\n\1""")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def kind_of(value: Any) -> str:
    """Names a value's type for a message."""
    kinds = {type(None): "missing", str: "text", list: "a list", dict: "an object", bool: "true or false"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing. False and 0 hold something."""
    return value is None or (isinstance(value, (str, list, dict)) and not value)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def from_json(text: str) -> Any:
    """Parses strict JSON, and raises a ValueError for anything else."""
    value = _STRICT_JSON.decode(text)
    if "\\u" in text:
        json.dumps(value, ensure_ascii=False).encode()  # raises a ValueError for half a surrogate pair
    return value


def from_json_or_python(text: str) -> Any:
    """Parses JSON, or a list or dictionary exactly as Python prints it, which is what pandas writes into CSV."""
    with suppress(ValueError):
        return from_json(text)
    with suppress(SyntaxError, TypeError, MemoryError), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text.strip())
        # NumPy prints a list with no commas, and Python would join its strings into one.
        if isinstance(value, list | dict) and repr(value) == text.strip():
            return from_json(json.dumps(value))
    raise ValueError("neither JSON nor a Python literal")


def parsed_if_printed(value: Any) -> Any:
    """Returns the list or object that a text spells, and any other value as it is."""
    with suppress(ValueError):
        if isinstance(value, str) and value.startswith(("[", "{")):
            return from_json_or_python(value)
    return value


def printed_texts(value: Any, parse: Callable[[str], Any] = from_json_or_python) -> list[str] | None:
    """Returns the list of texts that a text spells, or None for any other value."""
    with suppress(ValueError):
        if isinstance(value, str) and value.lstrip().startswith("[") and (found := parse(value)):
            return found if all(isinstance(each, str) for each in found) else None
    return None


def printed_line(value: Any) -> str | None:
    """Returns the text of a line of bytes as Python prints it, as in DeepMind Mathematics, or else None."""
    if isinstance(value, str) and _PRINTED_LINE.fullmatch(value):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return found.decode().strip() if isinstance(found := ast.literal_eval(value), bytes) else None
    return None


def as_structure[T](value: Any, kind: type[T], what: str) -> T:
    """Returns a list or an object, parsing it if it is text. A missing one is empty."""
    if value is None or value == "":
        return kind()
    if isinstance(value, str):
        try:
            value = from_json_or_python(value)
        except ValueError:
            raise BadConversationError(f"{what} is text that is not JSON, and should be {kind_of(kind())}") from None
    if not (value is None or isinstance(value, kind)):
        raise BadConversationError(f"{what} is {kind_of(value)}, and should be {kind_of(kind())}")
    return value or kind()


def as_flag(value: Any) -> bool | None:
    """Returns what a true or false value says, however it is spelt, and None for any other value."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def plain_number(number: float | str) -> str:
    """Writes a number with no exponent and no needless zeros: 1e-05 is `0.00001`, and 42.0 is `42`."""
    digits = f"{Decimal(str(number)):f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def as_text(value: Any, what: str) -> str:
    """Returns the text of a cell, which may hold a number. A missing one is empty."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return plain_number(value)
    if not isinstance(value, str | None):
        raise BadConversationError(f"{what} is {kind_of(value)}, and should be text")
    return value or ""
