"""Refuses the JSON schemas that llguidance would accept and then not enforce in full."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from k3mega.inference.grammar import GrammarError

Schema = dict[str, Any]
DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$schema", "$comment"),
    *("contentMediaType", "contentEncoding"),
    *("example", "discriminator", "nullable", "propertyOrdering", "strict"),  # OpenAPI's, and those of clients
}
"""Keywords that forbid no value."""
IDENTIFIERS = {"$id", "id", "$anchor"}
_NAMED_SCHEMAS = ("properties", "patternProperties", *DEFINITIONS)
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const", "enum")
_KNOWN = {
    *("type", "$ref", "required", "pattern", "format"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *_NAMED_SCHEMAS,
    *_SCHEMAS,
    *_NUMBERS,
    *IDENTIFIERS,
    *ANNOTATIONS,
}


def subschemas(schema: Schema) -> Iterator[Schema]:
    """Yields a schema and every schema inside it. It does not follow references."""
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(each := waiting.pop(), list):
            waiting += each
        elif isinstance(each, dict):
            yield each
            waiting += [each[key] for key in _SCHEMAS if key in each]
            waiting += [list(each[key].values()) for key in _NAMED_SCHEMAS if isinstance(each.get(key), dict)]


def _has_inexact_number(value: Any) -> bool:
    """Returns whether a JSON value holds a number that llguidance, which computes in fp64, may round."""
    if isinstance(value, dict | list):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) >= 2**53


def _counts_repeated_keys(schema: Schema) -> bool:
    """Returns whether `minProperties` needs two keys of the model's own choice, which a grammar cannot keep apart."""
    fewest = schema.get("minProperties")
    required = schema.get("required")
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    return is_open and isinstance(fewest, int | float) and fewest > named + 1


def _leads_outside_schemas(reference: str) -> bool:
    """Returns whether a `$ref` points to a place that `subschemas` does not reach, such as inside an annotation."""
    pointer = unquote(reference.partition("#")[2])
    steps = pointer.split("/")[1:] if pointer.startswith("/") else []  # otherwise it names a schema's id or anchor
    while steps:
        keyword, *steps = steps
        if steps and (keyword in _NAMED_SCHEMAS or (keyword in _SCHEMAS and steps[0].isdigit())):
            steps = steps[1:]
        elif keyword not in _SCHEMAS:
            return True
    return False


def check_schema(schema: Schema) -> None:
    """Raises `GrammarError` if an answer could follow the schema's grammar, and yet not be what the schema asks."""
    for each in subschemas(schema):
        for key, value in each.items():
            if key not in _KNOWN and (key == "x-guidance" or not key.startswith("x-")):
                raise GrammarError(f"the keyword `{key[:60]}` is not supported. Remove it")
            if key in ("id", "title", "description") and isinstance(value, dict):
                raise GrammarError(f"`{key}` should be text. If it is a property, put it under `properties`")
            if key == "$ref" and _leads_outside_schemas(str(value)):
                raise GrammarError(f"the reference `{str(value)[:60]}` leads to no schema. Move it under `$defs`")
            if key in _NUMBERS and _has_inexact_number(value):
                raise GrammarError(f"`{key}` has a number whose size is 2**53 or more. Remove it, or use a string")
        if _counts_repeated_keys(each):
            raise GrammarError("`minProperties` could be met by repeating a key. List the keys under `required`")
