"""Reads Harbor's task folders: `task.toml`, `instruction.md`, `environment/`, `tests/test.sh` and `solution/`."""

import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3mega.base.errors import UserError, first_line
from k3mega.envs.environment import Task

CONTEXT = "/tmp/.context"
"""Where `environment/` lies while the task is set up."""
_PASSED_OVER = ("FROM", "CMD", "ENTRYPOINT", "LABEL", "EXPOSE", "USER", "SHELL", "VOLUME", "HEALTHCHECK", "STOPSIGNAL")
_OF_THE_VERIFIER = ("tests", "logs", "run", "proc", "dev", "usr", "bin", "lib", "etc", "root", "")


def _instructions(dockerfile: Path) -> Iterator[tuple[str, str]]:
    lines = (line for line in dockerfile.read_text("utf-8-sig").splitlines() if not line.lstrip().startswith("#"))
    for line in re.sub(r"\\[ \t]*\n", " ", "\n".join(lines)).splitlines():
        if words := line.split(None, 1):
            yield words[0].upper(), "".join(words[1:]).strip()


def _copying(text: str) -> str:
    words = json.loads(text) if text.startswith("[") else shlex.split(text)
    *sources, place = (word for word in words if not word.startswith(("--chown", "--chmod", "--link")))
    if not sources or any(word.startswith(("--", "<<")) or "://" in word for word in sources):
        raise ValueError(f"COPY {text[:60]} needs more than the folder. Build the image, and name it in docker_image")
    quoted = shlex.quote(place)
    patterns = " ".join("*".join(map(shlex.quote, f"{CONTEXT}/{source}".split("*"))) for source in sources)
    return (
        f'for x in {patterns}; do if [ -d "$x" ]; then mkdir -p {quoted}; cp -a "$x/." {quoted}; '
        f'else mkdir -p "$(dirname {shlex.quote(place + "x")})"; cp -a "$x" {quoted}; fi; done'
    )


def _set_up(environment: Path, workdir: str, is_built: bool) -> tuple[list[str], str]:
    """A Dockerfile's steps as commands, and the folder in which they end. An image has been through most of them."""
    if not (dockerfile := environment / "Dockerfile").is_file():
        return [f"cp -a {CONTEXT}/. ."] * (environment.is_dir() and not is_built), workdir
    commands = []
    for instruction, text in _instructions(dockerfile):
        if instruction == "WORKDIR":
            workdir = posixpath.normpath(posixpath.join(workdir, text.strip('"')))
            commands.append(f"mkdir -p {shlex.quote(workdir)}; cd {shlex.quote(workdir)}")
        elif instruction in ("ENV", "ARG"):
            name, value = [*text.split(None, 1), ""][:2]
            commands.append(f"export {text}" if "=" in name else f'export {name}="{value}"')
        elif is_built or instruction in _PASSED_OVER:
            continue
        elif instruction in ("COPY", "ADD"):
            commands.append(_copying(text))
        elif instruction == "RUN" and "<<" not in text:
            commands.append(shlex.join(json.loads(text) if text.startswith('["') else ["bash", "-c", text]))
        else:
            raise ValueError(f"{instruction[:40]} needs a builder. Build the image, and name it in docker_image")
    return commands, workdir


def _unsupported(settings: dict[str, Any], folder: Path) -> str | None:
    needs = {
        "several steps": settings.get("steps"),
        "several containers": any(folder.glob("environment/*compose.y*ml")),
        "a GPU": settings.get("environment", {}).get("gpus"),
        "MCP servers of its own": settings.get("environment", {}).get("mcp_servers"),
    }
    return next((what for what, is_needed in needs.items() if is_needed), None)


def _read(folder: Path, name: str, images: str | None) -> Task:
    settings = tomllib.loads(file.read_text("utf-8-sig")) if (file := folder / "task.toml").exists() else {}
    environment, verifier = settings.get("environment", {}), settings.get("verifier", {})
    if what := _unsupported(settings, folder):
        raise ValueError(f"it needs {what}, which k3mega's sandbox lacks")
    if not (folder / "tests/test.sh").is_file():
        raise ValueError("it has no tests/test.sh")
    if not (prompt := (folder / "instruction.md").read_text("utf-8-sig").strip()):
        raise ValueError("its instruction.md is empty")
    image = None
    if images and (wanted := environment.get("docker_image")):
        image = Path(images, re.sub(r"[/:@]", "+", wanted).lstrip(".")).expanduser().resolve()
        if not image.is_dir():
            raise ValueError(f"its image {wanted} is not unpacked in {image}")
    commands, workdir = _set_up(folder / "environment", "/app", is_built=image is not None)
    artifacts = [each["source"] if isinstance(each, dict) else each for each in settings.get("artifacts", [])]
    workdir, *others = (posixpath.normpath(x) for x in (environment.get("workdir") or workdir, *artifacts))
    if not workdir.startswith("/") or (workdir.split("/")[1] in _OF_THE_VERIFIER and not (image and workdir[1:])):
        raise ValueError(f"its working folder is {workdir}, which the verifier needs for itself")
    kept = [x for x in others if x.startswith("/") and x.split("/")[1] not in _OF_THE_VERIFIER]
    return {
        "id": name,
        "prompt": prompt,
        "folder": str(folder.resolve()),
        "image": image and str(image),
        "set_up": commands,
        "workdir": workdir,
        "kept": [workdir, *kept],
        "verifier_seconds": float(verifier.get("timeout_sec", 600)),
        "budget": settings.get("metadata", {}).get("budget"),
    }


def read_harbor_tasks(path: str, images: str | None) -> list[Task]:
    """`path` is one task's folder, or has them at any depth."""
    root, tasks = Path(path).expanduser(), []
    for place, folders, files in root.walk(follow_symlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if "task.toml" in files or "instruction.md" in files:
            folders.clear()
            try:
                tasks.append(
                    _read(place, root.resolve().name if place == root else str(place.relative_to(root)), images)
                )
            except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
                raise UserError(f"The task {place} cannot be used: {first_line(error).rstrip('.')}.") from None
    if not tasks:
        raise UserError(f"env.tasks={path} is no folder of Harbor tasks, each with instruction.md and tests/test.sh.")
    return tasks
