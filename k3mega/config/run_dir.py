"""Where a run lives when `run.dir` is not given."""

import hashlib
import json
from pathlib import Path

from k3mega.config.compose import compose
from k3mega.config.effects import experiment_differences
from k3mega.config.schema import Config
from k3mega.config.search_path import shipped_options


def run_dir(config: Config) -> Path:
    """The same experiment always gets the same folder, so that running it again resumes it."""
    if config.run.dir is not None:
        return Path(config.run.dir).expanduser()
    # A user's own recipe counts as overrides, so that a change to its file is a new experiment.
    recipe = config.name
    changes = experiment_differences(
        compose([f"recipe={recipe}"] if recipe in shipped_options("recipe") else []), config
    )
    experiment = {key: new for key, (_, new) in changes.items()}
    digest = hashlib.sha256(json.dumps(experiment, sort_keys=True).encode()).hexdigest()[:8]
    return Path("runs", f"{recipe}-{digest}" if experiment else recipe)
