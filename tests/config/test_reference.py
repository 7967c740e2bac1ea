from tests.support.program import REPOSITORY
from tools.settings_reference import reference


def test_the_settings_reference_is_true():
    page = (REPOSITORY / "docs/settings.md").read_text()
    assert page == reference(), "run: .venv/bin/python tools/settings_reference.py > docs/settings.md"
    assert "|  |\n" not in page, "a setting has no description"
