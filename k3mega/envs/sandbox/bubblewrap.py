"""One sandbox: its own processes, users and network, a root in memory, and the programs of the host or of an image.

Its first process is a shell of ours, which nothing inside can kill. It runs each line that we send, and ends its
answer with a NUL. When it ends, as it does with us, the kernel takes every process and file of the sandbox with it.
"""

import asyncio
import base64
import os
import shlex
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from k3mega.config.rl import SandboxConfig
from k3mega.envs.clock import allow
from k3mega.envs.sandbox import archives, host, usage
from k3mega.envs.sandbox.mounts import MIB, lay_out
from k3mega.envs.sandbox.seccomp import system_call_filter
from k3mega.utils.errors import UserError

TESTS = "/tests"
MOST_TESTS = 1000
_NOBODY = 65534
_FILES_PER_MIB = 256  # as on a disk, where a file takes at least 4 KiB
_FIRST_PROCESS = 'while IFS= read -r -d "" line; do eval "$line"; printf "\\0"; done'
_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
}
_NAMES = (
    r"printf '127.0.0.1 localhost sandbox\n::1 localhost\n' >/etc/hosts; echo multi on >/etc/host.conf; "
    "echo root:x:0:0::/root:/bin/bash >/etc/passwd; echo root:x:0: >/etc/group"
)
_GRACE_SECONDS = 10
_TRANSFER_SECONDS = 300
_LOOK_SECONDS = 0.25


class Ran(NamedTuple):
    """The result of one command in a sandbox."""

    code: int | None
    """The exit status, or None if it was stopped by a limit, which `output` then names."""
    output: str


@contextmanager
def _passed_files(tests: Mapping[str, bytes]) -> Iterator[tuple[list[str], list[int]]]:
    """Yields bubblewrap's arguments for the seccomp filter and the read-only tests, and the descriptors they name."""
    with ExitStack() as stack:
        descriptors: list[int] = []

        def passed(content: bytes) -> str:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(content)
            file.seek(0)
            descriptors.append(file.fileno())
            return str(file.fileno())

        arguments = ["--seccomp", passed(system_call_filter())]
        if tests:
            arguments += ["--tmpfs", TESTS]
            for name, content in tests.items():
                arguments += ["--perms", "0755", "--file", passed(content), f"{TESTS}/{name}"]
            arguments += ["--remount-ro", TESTS]
        yield arguments, descriptors


class Sandbox:
    """A bubblewrap sandbox, which lasts as long as its `async with` block."""

    def __init__(
        self,
        limits: SandboxConfig,
        image: Path | None = None,
        workdir: str = "/app",
        tests: Mapping[str, bytes] | None = None,
        shown: Sequence[str] = (),
    ) -> None:
        """Describes a sandbox, which starts on entry.

        `tests` are files under `/tests`, and `shown` more of the host's folders. Neither can be written.
        """
        self.limits = limits
        self.workdir = workdir
        self._image = image
        self._tests = tests or {}
        self._shown = shown
        self._watcher: asyncio.Task[None] | None = None
        self.death: str | None = None
        """Why the sandbox has stopped, if what ran in it made it stop. From then on nothing runs."""

    async def __aenter__(self) -> Self:
        if not (program := shutil.which("bwrap")):
            raise UserError(f"The model's code runs only in a sandbox, and this machine has no `bwrap`. {host.INSTALL}")
        self._layout = lay_out(self._image, self.workdir, self.limits.disk_mib)
        apart = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--new-session"]
        own = ["--uid", "0", "--gid", "0", "--hostname", "sandbox", "--as-pid-1", "--die-with-parent", "--chdir", "/"]
        shown = [word for folder in self._shown for word in ("--ro-bind", folder, folder)]
        # The kernel does not limit root's processes. Another user might not reach the folders that are shown.
        as_nobody = os.geteuid() == 0 and not shown
        user: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if as_nobody else {}
        ours, theirs = socket.socketpair()  # unlike a pipe, it cannot be opened again through /proc
        with theirs, _passed_files(self._tests) as (files, descriptors):
            self._process = await asyncio.create_subprocess_exec(
                *(program, *apart, *own, *self._layout.arguments, *shown, *files),
                *("bash", "-c", _FIRST_PROCESS),
                stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=asyncio.subprocess.PIPE,
                env=_VARIABLES, cwd="/", start_new_session=True, pass_fds=descriptors, **user,
            )  # fmt: skip
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=2 * self.limits.disk_mib * MIB)
        try:
            await self._begin(program)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def _begin(self, program: str) -> None:
        limits = self.limits
        sizes = f"-u {limits.processes} -d {limits.memory_mib * 1024} -f {limits.disk_mib * 1024} -c 0"
        if await self.line(f"exec 2>/dev/null; LANG=C; {_NAMES}; ulimit {sizes} && printf ready") != b"ready":
            self._stop("")
            said = await self._process.stderr.read(400) if self._process.stderr else b""
            reason = said.decode(errors="replace").strip() or "its limits cannot be set"
            advice = host.advice(program, reason)
            raise UserError(f"The model's code runs only in a sandbox, and none starts here ({reason}). {advice}")
        self._watcher = asyncio.create_task(self._watch_usage())
        if self._layout.copies:
            await self.put(self._layout.copies)

    async def __aexit__(self, *_: object) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._writer.transport.abort()
        self._stop("it has been closed")
        await self._process.wait()

    def _stop(self, why: str) -> None:
        self.death = self.death or why
        with suppress(ProcessLookupError):
            self._process.kill()

    async def _watch_usage(self) -> None:
        """Enforces what the kernel does not: the memory of all processes together, and the count of files."""
        pid = self._process.pid
        limits = self.limits
        most_files = limits.disk_mib * _FILES_PER_MIB
        while not self.death:
            await asyncio.sleep(_LOOK_SECONDS)
            with suppress(OSError, ValueError):
                first = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
                root = Path(f"/proc/{first}/root")
                if usage.count_files(root, self._layout.in_memory) > most_files:
                    self._stop(f"it made more than {most_files:,} files")
                elif await asyncio.to_thread(usage.holds_more_than, root, limits.memory_mib * MIB):
                    self._stop(f"it took more than {limits.memory_mib} MiB of memory")

    async def line(self, text: str, seconds: float = 0, payload: bytes = b"") -> bytes:
        """Runs a line in the sandbox's first process, and returns what it prints.

        That is empty once the sandbox has stopped.
        """
        if self.death:
            return b""
        allow(seconds + _GRACE_SECONDS)
        try:
            async with asyncio.timeout(seconds + _GRACE_SECONDS):
                self._writer.write(text.encode() + b"\0" + payload)
                return (await self._reader.readuntil(b"\0"))[:-1]
        except (TimeoutError, asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
            self._stop("it ran out of processes or room, or ceased to answer")
            return b""

    async def execute(self, words: Sequence[str], seconds: float, before: str = ":") -> Ran:
        """Runs a command in the working folder.

        A time-out kills every process. `before` is a line for the first process.
        """
        most = self.limits.output_bytes
        output = "/run/output/text"
        # `timeout` ends with 137 as any killed program does, so the clock tells which it was. It is /proc/uptime, in
        # hundredths of a second, since bash has no fine clock of its own before version 5.
        found = await self.line(
            f"{before}; cd {shlex.quote(self.workdir)} || cd /; : >|{output}; text=\n"
            "read -r began _ </proc/uptime\n"
            f"LANG=C.UTF-8 timeout -s KILL {seconds:f} {shlex.join(words)} </dev/null >>{output} 2>&1; code=$?\n"
            "read -r ended _ </proc/uptime\n"
            f"((10#${{ended/.}} - 10#${{began/.}} < {int(seconds * 100)})) || {{ kill -9 -1; code=late; }}\n"
            f'IFS= read -r -d "" -N {most + 1} text <{output}; printf "%s %s" $code "$text"',
            seconds,
        )
        code, _, data = found.partition(b" ")
        text = data[:most].decode(errors="replace")
        if len(data) > most:
            text += f"\n[The output is cut at {most} bytes.]"
        if code.isdigit():
            return Ran(int(code), text)
        if code == b"late":
            return Ran(None, f"{text}\n[Killed after {seconds:g} s, with every other process.]".lstrip())
        self._stop("it ceased to answer")
        return Ran(None, f"[The sandbox has stopped: {self.death}.]")

    async def unpack(self, archive: bytes) -> bool:
        """Unpacks an archive into the root, and returns False if it does not fit."""
        payload = base64.b64encode(archive)
        unpacking = "{ base64 -d | tar -x -C / --no-same-owner && printf whole; cat >/dev/null; }"
        return await self.line(f"head -c {len(payload)} | {unpacking}", _TRANSFER_SECONDS, payload) == b"whole"

    async def put(self, files: Mapping[str, bytes | Path]) -> None:
        """Copies files in, by their places inside. A path may be a folder."""
        if not await self.unpack(await asyncio.to_thread(archives.pack, files)):
            raise UserError(f"The task's files do not fit in env.sandbox.disk_mib={self.limits.disk_mib}. Raise it.")

    async def take(self, places: Sequence[str]) -> bytes | None:
        """Ends every process, and returns those files as an archive that is safe to unpack. None if it has stopped."""
        names = shlex.join(place.strip("/") for place in places)
        packing = f"tar -c -C / --hard-dereference --ignore-failed-read -- {names} | base64 -w0"
        payload = await self.line(f"kill -9 -1; chmod -R u+rX -- {shlex.join(places)}; {packing}", _TRANSFER_SECONDS)
        return None if self.death else await asyncio.to_thread(archives.cleaned, payload, places)


async def check_sandbox(limits: SandboxConfig) -> None:
    async with Sandbox(limits):
        pass
