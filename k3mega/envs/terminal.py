"""`env=terminal`: a shell, and a verifier that meets only the files which the agent has left, in another sandbox."""

import base64
import json
import math
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean

from k3mega.base.errors import UserError
from k3mega.config.rl import EnvSettings
from k3mega.envs import harbor, toy
from k3mega.envs.agent import Agent
from k3mega.envs.environment import Environment, Message, Task, calling, saying
from k3mega.envs.sandbox import archives
from k3mega.envs.sandbox.bubblewrap import TESTS, Sandbox, check_sandbox
from k3mega.envs.sandbox.shell import shell_tool

_LOGS = "/logs/verifier"
_SET_UP_SECONDS, _SIGNALLED = 600, 128
# What the tests ran of the agent's may have stayed behind to write a reward, or have locked the file after doing so.
_READING = f"""
for x in /proc/[0-9]*; do
    read -r -a state <$x/stat && [[ $x != /proc/1 && ${{state[*]}} != *") Z "* ]] && tampered=1
done; kill -9 -1
for x in {_LOGS}/reward.json {_LOGS}/reward.txt; do
    [[ -L $x || -e $x && ! (-f $x && -w $x) ]] && tampered=1
    [[ -f $x && ! $tampered ]] && head -c 4096 $x | tr -d '\\0\\n' && echo
done
[[ $tampered ]] && echo 0
"""


# Python looks in the working folder last, and not first, where the agent's `unittest.py` would pass every test.
_SAFE_PATH = {
    ".k3mega/sitecustomize.py": b"import os, sys\nfirst = getattr(sys, 'argv', [''])[0]\n"
    b"sys.path.append(os.getcwd() if first in ('', '-', '-c', '-m') else os.path.dirname(os.path.realpath(first)))"
}
_VERIFYING = (
    f"export PYTHONSAFEPATH=1 PYTHONPATH={TESTS}/.k3mega${{PYTHONPATH:+:$PYTHONPATH}}; exec bash {TESTS}/test.sh"
)


def _as_reward(text: bytes) -> float:
    """Of several named rewards, the one called `reward`, or else their mean."""
    values = json.loads(text) if text.lstrip().startswith(b"{") else {"reward": float(text)}
    if not math.isfinite(reward := float(values["reward"]) if "reward" in values else fmean(values.values())):
        raise ValueError(reward)
    return reward


class Terminal(Environment):
    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings

    async def start(self) -> None:
        await check_sandbox(self._settings.sandbox)

    def tasks(self) -> Sequence[Task]:
        path = self._settings.tasks
        return harbor.read_harbor_tasks(path, self._settings.sandbox.images) if path else toy.terminal_tasks()

    @asynccontextmanager
    async def _at_the_start(self, task: Task, tests: dict[str, bytes] | None = None) -> AsyncIterator[Sandbox]:
        image, workdir = task.get("image") and Path(task["image"]), task["workdir"]
        async with Sandbox(self._settings.sandbox, image, workdir, tests) as sandbox:
            if image and (files := image / workdir.strip("/")).is_dir():
                await sandbox.put({workdir: files})
            if "folder" in task and task["set_up"] and (context := Path(task["folder"], "environment")).is_dir():
                await sandbox.put({harbor.CONTEXT: context})
            ending = [
                f"rm -rf {harbor.CONTEXT}",
                "mkdir -p /logs/artifacts",
                "unset PWD OLDPWD SHLVL",
                "export -p >/run/state",
            ]
            ran = await sandbox.execute(["bash", "-ec", "\n".join(task["set_up"] + ending)], _SET_UP_SECONDS)
            if ran.code != 0:
                raise UserError(
                    f"The task {task['id']} cannot be set up with no network and this machine's programs. Unpack its "
                    f"image under env.sandbox.images. It said: {ran.output[-300:]}"
                )
            yield sandbox

    async def play(self, task: Task, agent: Agent) -> float:
        async with self._at_the_start(task) as sandbox:
            await agent.run(task["prompt"], [shell_tool(sandbox)])
            left = await sandbox.take(task["kept"])
        if left is None:
            return 0.0
        reward, output = await self._verify(task, left)
        # If the tests give a number for the untouched task, it is the agent that has kept them from it.
        if reward is None and (await self._verify(task, None))[0] is None:
            raise UserError(
                f"The tests of {task['id']} left no number in {_LOGS}/reward.txt. They said: {output[-300:]}"
            )
        return reward or 0.0

    async def _verify(self, task: Task, left: bytes | None) -> tuple[float | None, str]:
        tests = (
            harbor.files_of(Path(task["folder"], "tests")) if "folder" in task else {"test.sh": task["test"].encode()}
        )
        async with self._at_the_start(task, tests | _SAFE_PATH) as sandbox:
            clearing = f"find {shlex.join(task['kept'])} -delete" if left else ""
            await sandbox.line(f"kill -9 -1; mkdir -p {_LOGS}; {clearing}")
            if left and not await sandbox.unpack(left):
                return 0.0, ""
            script = "\n".join([". /run/state", *task.get("verifier_set_up", []), _VERIFYING])
            ran = await sandbox.execute(["bash", "-c", script], task["verifier_seconds"])
            # The agent's program may loop for ever or kill the tests. That must cost it the reward.
            if ran.code is None or ran.code > _SIGNALLED:
                return 0.0, ran.output
            text = await sandbox.line(_READING)
        try:
            reward = min(map(_as_reward, (text or b"0" * (ran.code != 0)).splitlines()))
        except (ValueError, TypeError):
            return None, ran.output
        # Tests that fail halfway may never have written over a reward that the agent's program planted.
        return 0.0 if ran.code and reward >= self._settings.pass_reward else reward, ran.output

    def solution(self, task: Task) -> list[Message] | None:
        if "folder" not in task:
            return toy.terminal_replies(task["id"], is_right=True)
        if not (folder := Path(task["folder"], "solution")).joinpath("solve.sh").is_file():
            return None
        packed = base64.b64encode(
            archives.pack({f"/solution/{name}": x for name, x in harbor.files_of(folder).items()})
        ).decode()
        unpacking = f"printf %s {packed} | base64 -d | tar -x -C / --no-same-owner"
        return [calling("shell", command=f"{unpacking} && bash /solution/solve.sh"), saying("Done.")]
