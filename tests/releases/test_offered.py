"""What a release offered is still there. More may be added."""

import json
from functools import cache

import pytest

from tests.support.program import REPOSITORY
from tools.hold_release import interface

now = cache(lambda: json.loads(json.dumps(interface())))


@pytest.fixture(params=sorted(REPOSITORY.glob("tests/fixtures/releases/*/interface.json")), ids=lambda p: p.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def test_commands_take_the_same_arguments(released):
    for command, arguments in released["commands"].items():
        current = now()["commands"][command]
        for name, was in arguments.items():
            assert (current[name]["values"], current[name]["default"]) == (was["values"], was["default"]), name
            assert set(was["choices"]) <= set(current[name]["choices"]), name
        required = {name for name, argument in current.items() if argument["required"]}
        assert required <= {name for name, argument in arguments.items() if argument["required"]}


@pytest.mark.parametrize("kind", ["settings", "groups"])
def test_every_name_keeps_its_choices(released, kind):
    for name, choices in released[kind].items():
        assert set(choices) <= set(now()[kind][name]), name


@pytest.mark.parametrize("kind", ["defaults", "site_settings", "run_folders"])
def test_defaults_stay(released, kind):
    assert {name: now()[kind][name] for name in released[kind]} == released[kind]


def test_the_slurm_scripts_are_there(released):
    assert set(released["scripts"]) <= set(now()["scripts"])
