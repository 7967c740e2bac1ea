"""The commands of `docs/campaign.md`. Only the download is stood in for."""

import re
import shlex
from pathlib import Path

import pyarrow
import pytest

from tests.support.corpora import hub_files, write_files
from tests.support.program import REPOSITORY, k3mega, metrics
from tests.support.text import short_documents


@pytest.mark.slow
def test_the_page_leads_from_a_dataset_to_a_table_of_scores(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    for folder in ("examples", "docs"):
        Path(folder).symlink_to(REPOSITORY / folder)
    page = Path("docs/campaign.md").read_text()
    write_files(".", dict(re.findall(r"Save it as `(.*?)`.\n\n```yaml\n(.*?)```", page, re.DOTALL)))
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        if program == "hf":
            write_files(arguments[-1], hub_files(pyarrow.table({"text": short_documents(2000)})))
        else:
            out = k3mega(*arguments).out

    stable, plain, mixed = (metrics(f"runs/campaign/{name}") for name in ("stable", "plain", "mixed"))
    assert stable[-1]["lr"] == 0.006 and plain[-1]["lr"] == mixed[-1]["lr"] == pytest.approx(0.0006)
    assert plain[-1]["val_loss"] < stable[-1]["val_loss"] and "val_loss/manual" in mixed[-1]
    header, _, *rows = ([cell.strip() for cell in row.split("|")] for row in out.split("\n\n")[1].splitlines()[:-1])
    bits = [float(row[header.index("toy_perplexity/bits_per_byte")]) for row in rows]
    assert [row[1].rpartition("/")[2] for row in rows] == ["mixed", "plain", "stable", "average"]
    assert len(set(bits)) == 4 and max(bits) < 6
