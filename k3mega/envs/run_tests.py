"""Runs inside a sandbox, under its Python: `python3 run_tests.py TOKEN_FILE TEST_FILE...`.

It writes the token back only once every test has passed, so that code which merely exits with 0 passes nothing.
"""

import ast
import asyncio
import inspect
import runpy
import sys
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def names_of_tests(source: str) -> list[str]:
    """Of the functions that are tests, and the classes that have some."""

    def is_one(node: ast.AST) -> bool:
        return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")

    nodes: list[Any] = ast.parse(source).body
    return [x.name for x in nodes if is_one(x) or (isinstance(x, ast.ClassDef) and any(map(is_one, x.body)))]


def _case(test: Callable[[], Any], name: str) -> unittest.TestCase:
    run = (lambda: asyncio.run(test())) if inspect.iscoroutinefunction(test) else test
    return unittest.FunctionTestCase(run, description=name)


def _cases(path: str) -> Iterator[Any]:
    found = runpy.run_path(path, run_name="tests")
    for name in names_of_tests(Path(path).read_text("utf-8")):
        if (value := found[name]).__module__ != "tests":
            raise SystemExit(f"The test {name} has been replaced.")
        if not isinstance(value, type):
            yield _case(value, name)
        elif issubclass(value, unittest.TestCase):
            yield unittest.defaultTestLoader.loadTestsFromTestCase(value)
        else:
            yield from (_case(getattr(value(), x), f"{name}.{x}") for x in dir(value) if x.startswith("test"))


def main() -> None:
    token_file, *paths = map(Path, sys.argv[1:])
    token = token_file.read_text()
    token_file.unlink()
    # The repository comes last, so that no file of the agent's stands in for the tests' or the standard library's.
    sys.path += [*(str(path.parent) for path in paths), str(Path.cwd())]
    vars(unittest)["main"] = lambda *_, **__: None
    result = unittest.TextTestRunner(buffer=True).run(
        unittest.TestSuite(x for path in paths for x in _cases(str(path)))
    )
    if result.wasSuccessful() and not result.skipped:
        token_file.write_text(token)


if __name__ == "__main__":
    main()
