import re

from tests.support.program import REPOSITORY
from tools.settings_reference import reference


def test_the_settings_reference_is_true():
    page = (REPOSITORY / "docs/settings.md").read_text()
    assert page == reference(), "run: .venv/bin/python tools/settings_reference.py > docs/settings.md"
    assert "|  |\n" not in page, "a setting has no description"


def test_every_link_in_the_docs_leads_somewhere():
    for page in (REPOSITORY / "README.md", REPOSITORY / "recipes/README.md", *REPOSITORY.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
