"""Reads Harbor's task folders: `task.toml`, `instruction.md`, `environment/`, `tests/test.sh` and `solution/`."""

import json
import posixpath
import re
import shlex
import tomllib
import zlib
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

from k3mega.base.errors import UserError, first_line
from k3mega.envs.environment import Task
from k3mega.envs.sandbox.bubblewrap import MOST_TESTS

CONTEXT = "/tmp/.context"
"""Where `environment/` lies while the task is set up."""
_ARTIFACTS = "/logs/artifacts"
_PASSED_OVER = ("FROM", "CMD", "ENTRYPOINT", "LABEL", "EXPOSE", "USER", "SHELL", "VOLUME", "HEALTHCHECK", "STOPSIGNAL")
_OF_THE_VERIFIER = ("tests", "logs", "run", "proc", "dev", "usr", "bin", "lib", "etc", "root", "")


def _instructions(dockerfile: Path) -> Iterator[tuple[str, str]]:
    lines = (line for line in dockerfile.read_text("utf-8-sig").splitlines() if not line.lstrip().startswith("#"))
    for line in re.sub(r"\\[ \t]*\n", " ", "\n".join(lines)).splitlines():
        if words := line.split(None, 1):
            yield words[0].upper(), "".join(words[1:]).strip()


def _copying(words: list[str]) -> str:
    *sources, place = (word for word in words if not word.startswith(("--chown", "--chmod", "--link")))
    if not sources or any(word.startswith(("--", "<<")) or "://" in word for word in sources):
        raise ValueError(f"COPY {words[0][:60]} needs a builder. Build the image, and name it in docker_image")
    quoted = shlex.quote(place)
    patterns = " ".join("*".join(map(shlex.quote, f"{CONTEXT}/{source}".split("*"))) for source in sources)
    return (
        f'for x in {patterns}; do if [ -d "$x" ]; then mkdir -p {quoted}; cp -a "$x/." {quoted}; '
        f'else mkdir -p "$(dirname {shlex.quote(place + "x")})"; cp -a "$x" {quoted}; fi; done'
    )


def _exporting(variables: dict[str, str]) -> list[str]:
    """`$NAME` in a value is the sandbox's own, and never the host's."""
    escaped = {name: re.sub(r'(["`\\])', r"\\\1", str(value)) for name, value in variables.items()}
    return [f'export {shlex.quote(name)}="{value}"' for name, value in escaped.items()]


def _set_up(environment: Path, workdir: str, is_built: bool) -> tuple[list[str], str]:
    """A Dockerfile's steps as commands, and the folder in which they end. An image has been through most of them."""
    if not (dockerfile := environment / "Dockerfile").is_file():
        return [f"cp -a {CONTEXT}/. ."] * (environment.is_dir() and not is_built), workdir
    commands, variables = [], dict[str, str]()

    def words_of(text: str) -> list[str]:
        words = json.loads(text) if text.startswith('["') else shlex.split(text)
        return [Template(word).safe_substitute(variables) for word in words]

    for instruction, text in _instructions(dockerfile):
        if instruction == "WORKDIR":
            workdir = posixpath.normpath(posixpath.join(workdir, " ".join(words_of(text))))
            commands.append(f"mkdir -p {shlex.quote(workdir)}; cd {shlex.quote(workdir)}")
        elif instruction in ("ENV", "ARG"):
            first, *rest = words_of(text)
            new = dict(word.split("=", 1) for word in (first, *rest)) if "=" in first else {first: " ".join(rest)}
            variables |= new
            commands += _exporting(new)
        elif is_built or instruction in _PASSED_OVER:
            continue
        elif instruction in ("COPY", "ADD"):
            commands.append(_copying(words_of(text)))
        elif instruction == "RUN" and not re.search(r"<<-?['\"]?[A-Z]", text):
            commands.append(shlex.join(json.loads(text) if text.startswith('["') else ["bash", "-c", text]))
        else:
            raise ValueError(f"{instruction[:40]} needs a builder. Build the image, and name it in docker_image")
    return commands, workdir


def files_of(folder: Path) -> dict[str, bytes]:
    """By their names within it, through any links. bash cannot read a script with Windows' line ends."""
    paths = sorted(place / name for place, _, names in folder.walk(follow_symlinks=True) for name in names)
    if len(paths) > MOST_TESTS:
        raise ValueError(f"{folder.name}/ has over {MOST_TESTS:,} files")
    found = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return {name: x.replace(b"\r\n", b"\n") if name.endswith(".sh") else x for name, x in found.items()}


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
    kept = [posixpath.join(workdir, x) for x in others]
    if taken := [x for x in kept if x.split("/")[1] in _OF_THE_VERIFIER and not x.startswith((workdir, _ARTIFACTS))]:
        raise ValueError(f"its artifact {taken[0]} lies where the verifier's own files do")
    stamp = [files_of(folder / "tests"), files_of(folder / "solution")]
    return {
        "id": name,
        "prompt": prompt,
        "folder": str(folder.resolve()),
        "image": image and str(image),
        "set_up": commands + _exporting(environment.get("env", {})),
        "verifier_set_up": _exporting(verifier.get("env", {})),
        "stamp": zlib.crc32(repr(stamp).encode()),
        "workdir": workdir,
        "kept": [workdir, _ARTIFACTS, *kept],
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
