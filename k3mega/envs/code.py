"""`env=code`: a repository to patch, with visible tests for feedback and hidden ones for the reward."""

import secrets
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from k3mega.base.errors import UserError
from k3mega.config.rl import EnvSettings
from k3mega.envs import run_tests
from k3mega.envs.agent import Agent
from k3mega.envs.environment import Environment, Message, Task, calling, saying
from k3mega.envs.human_eval import human_eval_tasks
from k3mega.envs.sandbox import archives
from k3mega.envs.sandbox.bubblewrap import MOST_TESTS, TESTS, Sandbox
from k3mega.envs.sandbox.shell import shell_tool
from k3mega.envs.task_files import read_tasks

_APP, _RUNNER, _TOKEN = "/app", "run_tests.py", "/tmp/token"
_FILE_SETS = ("files", "visible_tests", "hidden_tests", "solution")


def _placed(files: dict[str, str] | None) -> dict[str, bytes]:
    return {f"{_APP}/{name}": text.encode() for name, text in (files or {}).items()}


class Code(Environment):
    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings

    async def start(self) -> None:
        async with Sandbox(self._settings.sandbox) as sandbox:
            if (await sandbox.execute(["python3", "-c", ""], 60)).code != 0:
                raise UserError("env=code needs a python3 under /usr. Install the system's, on every node.")

    def tasks(self) -> Sequence[Task]:
        return read_tasks(self._settings.tasks, self._settle) if self._settings.tasks else human_eval_tasks()

    def _settle(self, task: Task) -> str | None:
        """Makes its `repository` absolute, or says what is wrong with the task."""
        for key in _FILE_SETS:
            if not isinstance(files := task.get(key) or {}, dict) or not all(
                isinstance(x, str) for x in files.values()
            ):
                return f"its `{key}` is not an object of file names and their text"
            for name in files:
                if name.startswith("/") or ".." in (parts := PurePosixPath(name).parts) or not parts or "\0" in name:
                    return f"the file {name[:80]!r} of its `{key}` lies outside the repository"
        try:
            hidden = task.get("hidden_tests") or {}
            if not any(run_tests.names_of_tests(text) for name, text in hidden.items() if name.endswith(".py")):
                return "no Python file of its `hidden_tests` has a function or a method whose name starts with `test`"
        except (SyntaxError, ValueError) as error:
            return f"one of its `hidden_tests` is not Python ({error})"
        if max(len(hidden), len(task.get("visible_tests") or {})) > MOST_TESTS:
            return f"it has over {MOST_TESTS:,} files of tests"
        if task.get("repository"):
            folder = Path(str(self._settings.tasks)).expanduser().parent / str(task["repository"])
            task["repository"] = str(folder.resolve())
            return None if folder.is_dir() else f"its `repository`, {folder}, is no folder"
        return None

    async def play(self, task: Task, agent: Agent) -> float:
        left = self._settings.submissions

        async def submit() -> str:
            """Runs the visible tests, as they were given, on your files. Submissions are limited."""
            nonlocal left
            if not (left := left - 1):
                agent.stop()
            has_passed, output = await self._test(await sandbox.take([_APP]), task.get("visible_tests") or {})
            return f"{'Passed.' if has_passed else f'{output}\nFailed.'} Submissions left: {left}."

        async with Sandbox(self._settings.sandbox) as sandbox:
            await sandbox.put({_APP: Path(task["repository"])} if task.get("repository") else {})
            await sandbox.put(_placed(task.get("files")) | _placed(task.get("visible_tests")))
            await agent.run(task["prompt"], [shell_tool(sandbox), submit])
            files = await sandbox.take([_APP])
        return float((await self._test(files, task["hidden_tests"]))[0])

    async def _test(self, files: bytes | None, tests: dict[str, str]) -> tuple[bool, str]:
        """The tests lie outside the repository, where nothing of the agent's can stand in for them."""
        own, token = {f"own/{name}": text.encode() for name, text in tests.items()}, secrets.token_hex()
        async with Sandbox(
            self._settings.sandbox, tests=own | {_RUNNER: Path(run_tests.__file__).read_bytes()}
        ) as sandbox:
            data = _placed({name: text for name, text in tests.items() if not name.endswith(".py")})
            if files is None or not await sandbox.unpack(files):
                return False, "The files could not be copied."
            if not await sandbox.unpack(archives.pack(data | {_TOKEN: token.encode()})):
                return False, "The tests' data could not be copied."
            scripts = (f"{TESTS}/{name}" for name in own if name.endswith(".py"))
            command = ["python3", "-I", f"{TESTS}/{_RUNNER}", _TOKEN, *scripts]
            ran = await sandbox.execute(command, sandbox.limits.command_seconds)
            returned = await sandbox.line(f"head -c {len(token)} {_TOKEN} | tr -d '\\0'")
        return ran.code == 0 and returned == token.encode(), ran.output

    def solution(self, task: Task) -> list[Message] | None:
        commands = (
            f"printf %s {shlex.quote(text)} | install -D -m 644 /dev/stdin {shlex.quote(f'{_APP}/{name}')}"
            for name, text in (task.get("solution") or {}).items()
        )
        replies = [calling("shell", command=command) for command in commands]
        return [*replies, calling("submit"), saying("Done.")] if replies else None
