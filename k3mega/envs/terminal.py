"""`env=terminal`: a shell, and a verifier that meets only the files which the agent has left, in another sandbox."""

import base64
import json
import math
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from k3mega.base.errors import UserError
from k3mega.config.rl import EnvSettings
from k3mega.envs import harbor, toy
from k3mega.envs.agent import Agent
from k3mega.envs.environment import Environment, Message, Task, calling, saying
from k3mega.envs.sandbox import archives
from k3mega.envs.sandbox.bubblewrap import Sandbox, check_sandbox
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


def _as_reward(text: bytes) -> float:
    value = json.loads(text)
    if isinstance(value, dict):
        (value,) = [value["reward"]] if "reward" in value else value.values()
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)


class Terminal(Environment):
    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings

    async def start(self) -> None:
        await check_sandbox(self._settings.sandbox)

    def tasks(self) -> Sequence[Task]:
        path = self._settings.tasks
        return harbor.read_harbor_tasks(path, self._settings.sandbox.images) if path else toy.terminal_tasks()

    @asynccontextmanager
    async def _at_the_start(self, task: Task) -> AsyncIterator[Sandbox]:
        image, workdir = task.get("image") and Path(task["image"]), task["workdir"]
        async with Sandbox(self._settings.sandbox, image, workdir) as sandbox:
            if image and (files := image / workdir.strip("/")).is_dir():
                await sandbox.put({workdir: files})
            if "folder" in task and task["set_up"] and (context := Path(task["folder"], "environment")).is_dir():
                await sandbox.put({harbor.CONTEXT: context})
            ending = [f"rm -rf {harbor.CONTEXT}", "unset PWD OLDPWD SHLVL", "export -p >/run/state"]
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
        return 0.0 if left is None else await self._verify(task, left)

    async def _verify(self, task: Task, left: bytes) -> float:
        tests = (
            {"/tests": Path(task["folder"], "tests")} if "folder" in task else {"/tests/test.sh": task["test"].encode()}
        )
        async with self._at_the_start(task) as sandbox:
            await sandbox.line(f"kill -9 -1; mkdir -p {_LOGS}; find {shlex.join(task['kept'])} -delete")
            await sandbox.put(tests)
            if not await sandbox.unpack(left):
                return 0.0
            command = ["bash", "-c", ". /run/state; exec bash /tests/test.sh"]
            ran = await sandbox.execute(command, task["verifier_seconds"])
            # The agent's program may loop for ever or kill the tests. That must cost it the reward.
            if ran.code is None or ran.code > _SIGNALLED:
                return 0.0
            text = await sandbox.line(_READING)
        try:
            return min(map(_as_reward, (text or b"0" * (ran.code != 0)).splitlines()))
        except (ValueError, TypeError):
            raise UserError(
                f"The tests of {task['id']} left no number in {_LOGS}/reward.txt. They said: {ran.output[-300:]}"
            ) from None

    def solution(self, task: Task) -> list[Message] | None:
        if "folder" not in task:
            return toy.terminal_replies(task["id"], is_right=True)
        if not (folder := Path(task["folder"], "solution")).joinpath("solve.sh").is_file():
            return None
        packed = base64.b64encode(archives.pack({"/solution": folder})).decode()
        unpacking = f"printf %s {packed} | base64 -d | tar -x -C / --no-same-owner"
        return [calling("shell", command=f"{unpacking} && bash /solution/solve.sh"), saying("Done.")]
