import re
import shlex

from k3mega.cli.main import _parse
from k3mega.config.compose import compose, expand_sweep
from tests.support.program import REPOSITORY
from tools.settings_reference import reference

PAGES = (REPOSITORY / "README.md", REPOSITORY / "recipes/README.md", *sorted(REPOSITORY.glob("docs/*.md")))


def test_the_settings_reference_is_true():
    page = (REPOSITORY / "docs/settings.md").read_text()
    assert page == reference(), "run: .venv/bin/python tools/settings_reference.py > docs/settings.md"
    assert "|  |\n" not in page, "a setting has no description"


def test_every_link_in_the_docs_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def documented_commands():
    """The arguments of each k3mega command in the docs' shell blocks and in `--help`."""
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines()]
    for module in REPOSITORY.glob("k3mega/cli/*.py"):
        lines += re.findall(r"^  (k3mega .*?)(?:  |$)", module.read_text(), re.MULTILINE)
    for line in sorted(set(lines)):
        line = re.sub(r"slurm/(?!site)(\w+)\.sh", lambda found: "k3mega " + found[1].replace("pretrain", "train"), line)
        line = re.sub(r"ablate \S+ \S+", "train", line)
        line = re.sub(
            r"(\S*)\{([\w,]+)\}(\S*)", lambda m: " ".join(m[1] + each + m[3] for each in m[2].split(",")), line
        )
        if "k3mega" in (words := shlex.split(line, comments=True)):
            yield tuple(words[words.index("k3mega") + 1 :])


def test_documented_commands_have_only_flags_and_settings_that_exist():
    parsed = [_parse(words) for words in set(documented_commands())]
    assert len(parsed) > 40
    for overrides in {tuple(getattr(arguments, "overrides", ())) for arguments in parsed}:
        compose([text for text, _ in expand_sweep(overrides)[-1]])
