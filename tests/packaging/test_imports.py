import re
import subprocess
import sys
import tomllib

import pytest

from tests.support.program import REPOSITORY

LAYERS, *_ = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]


def test_every_package_has_its_row_and_the_docs_show_the_same():
    rows = [[name.removeprefix("k3mega.") for name in row.split(" | ")] for row in LAYERS["layers"][:-1]]
    packages = {path.parent.name for path in REPOSITORY.glob("k3mega/*/__init__.py")}
    assert {name for row in rows for name in row} == packages | {"api"}
    section = (REPOSITORY / "docs/architecture.md").read_text().partition("## The packages")[2].partition("\n#")[0]
    assert [re.findall(r"`(\w+)", line.split("|")[1]) for line in section.splitlines() if line.startswith("| `")][
        :-1
    ] == rows


def test_importing_the_api_loads_no_torch():
    code = "import sys, k3mega.api; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_showing_a_steps_documents_loads_no_torch(corpus):
    code = "import sys; from k3mega.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "documents", "1", f"data.path={corpus}"]).returncode == 0


@pytest.mark.slow
def test_training_on_cpu_starts_without_loading_transformers_or_inductor():
    code = "from k3mega.runtime.process import set_up_libraries; set_up_libraries(); import sys, k3mega.job.train.run"
    loaded = "{'transformers', 'torch._inductor.compile_fx'} & set(sys.modules) or None"
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit({loaded})"]).returncode == 0
