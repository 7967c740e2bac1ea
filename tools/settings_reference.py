"""Prints docs/settings.md from the settings' own definitions."""

import json
from itertools import groupby

from k3mega.config.compose import GROUPS, compose
from k3mega.config.schema import Config
from k3mega.config.search_path import shipped_options
from k3mega.config.tree import as_tree, describe_settings, flatten

INTRODUCTION = """# Settings

Every setting is a Hydra override: `k3mega train optim.lr=1e-3 model.moe.experts=16`. Overrides win
over the recipe, [in this order](configuration.md#groups), and `k3mega train --cfg job` prints the result.
`NAME` is a name of your choice. The values below are those of the default recipe, `tiny`. Where it
has none, they are the defaults.
"""


def reference() -> str:
    values = flatten(as_tree(compose([])))
    lines = [INTRODUCTION, "| Group | Options |", "|---|---|"]
    lines += [
        f"| `{group}=` | {', '.join(f'`{name}`' for name in shipped_options(group))} |"
        for group in (*GROUPS, "ablation")
    ]
    # Those of a phase, and of one environment in a mixture, repeat the ones above them.
    settings = [
        setting for setting in describe_settings(Config) if not setting.key.startswith(("parallel.phases.", "env.mix."))
    ]
    for section, members in groupby(
        settings, lambda setting: setting.key.split(".")[0] if "." in setting.key else "general"
    ):
        lines += ["", f"## {section}", "", "| Setting | Value | Meaning |", "|---|---|---|"]
        for setting in members:
            found = values.get(setting.key, setting.default)
            value = "" if found is ... else f"`{json.dumps(found)}`"
            choices = f" One of {', '.join(f'`{choice}`' for choice in setting.choices)}." if setting.choices else ""
            lines.append(f"| `{setting.key}` | {value} | {setting.description}{choices} |")
        if section == "parallel":
            lines.append("| `parallel.phases.NAME.*` | | Any of the above, for one phase of the curriculum. |")
        if section == "env":
            lines.append("| `env.mix.NAME.*` | | Any of the above, for one environment of a mixture. |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
