"""Runs inside a sandbox, under its Python: `python3 run_tests.py TOKEN_FILE TEST_FILE...`.

It writes the token back only once every test has passed, so that code which merely exits with 0 passes nothing.
"""

import inspect
import runpy
import sys
import unittest
from pathlib import Path


def main() -> None:
    token = Path(sys.argv[1]).read_text()
    Path(sys.argv[1]).unlink()
    sys.path.append(str(Path.cwd()))  # last, so that no file of the agent's stands in for the standard library's
    suite = unittest.TestSuite()
    for path in sys.argv[2:]:
        for name, value in runpy.run_path(path, run_name="tests").items():
            if getattr(value, "__module__", None) != "tests":
                continue
            if isinstance(value, type) and issubclass(value, unittest.TestCase):
                suite.addTests(unittest.defaultTestLoader.loadTestsFromTestCase(value))
            elif name.startswith("test") and inspect.isfunction(value):
                suite.addTest(unittest.FunctionTestCase(value, description=name))
    result = unittest.TextTestRunner(buffer=True).run(suite)
    if result.wasSuccessful() and not result.skipped:
        Path(sys.argv[1]).write_text(token)


if __name__ == "__main__":
    main()
