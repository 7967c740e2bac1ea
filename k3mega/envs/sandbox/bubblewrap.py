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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from k3mega.base.errors import UserError
from k3mega.config.rl import SandboxConfig
from k3mega.envs.clock import allow
from k3mega.envs.sandbox import archives

TESTS, MOST_TESTS = "/tests", 1000
_MIB, _NOBODY = 2**20, 65534
_FIRST_PROCESS = 'while IFS= read -r -d "" line; do eval "$line"; printf "\\0"; done'
_PROGRAMS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "etc/alternatives", "etc/ld.so.cache")
_NEVER_OF_AN_IMAGE = ("proc", "dev", "sys", "run", "tmp", "root", "app", "tests", "logs", "solution")
_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
}
_NAMES = (
    "echo 127.0.0.1 localhost sandbox >/etc/hosts; echo root:x:0:0::/root:/bin/bash >/etc/passwd; "
    "echo root:x:0: >/etc/group"
)
_GRACE_SECONDS, _TRANSFER_SECONDS, _LOOK_SECONDS = 10, 300, 0.25
_INSTALL = "Install bubblewrap 0.8 or newer, as with `apt-get install bubblewrap`, on a node that has user namespaces."


class Ran(NamedTuple):
    code: int | None
    """None if it was stopped by a limit, which `output` then names."""
    output: str


def _mounts(limits: SandboxConfig, image: Path | None, writable: Sequence[str]) -> list[str]:
    def in_memory(place: str, mib: int) -> list[str]:
        return ["--size", str(mib * _MIB), "--tmpfs", place]

    found = [*in_memory("/", limits.disk_mib), "--proc", "/proc", "--dev", "/dev", *in_memory("/dev/shm", 16)]
    found += ["--remount-ro", "/dev", *in_memory("/run", 4), *in_memory("/run/output", 4)]
    for name in sorted({x.name for x in image.iterdir()} - set(_NEVER_OF_AN_IMAGE)) if image else _PROGRAMS:
        if (path := (image or Path("/")) / name).is_symlink():
            found += ["--symlink", str(path.readlink()), f"/{name}"]
        elif f"/{name}" not in writable:
            found += ["--ro-bind-try", str(path), f"/{name}"]
    for place in writable:
        found += in_memory(place, limits.disk_mib) if image and place.count("/") > 1 else ["--dir", place]
    return [*found, "--dir", "/tmp", "--dir", "/root", *([] if image else ["--dir", "/var/tmp"])]


@contextmanager
def _as_read_only_files(tests: Mapping[str, bytes]) -> Iterator[tuple[list[str], list[int]]]:
    """bubblewrap's arguments, and the descriptors that they name."""
    with ExitStack() as stack:
        arguments, descriptors = ["--tmpfs", TESTS], []
        for name, content in tests.items():
            file = stack.enter_context(os.fdopen(os.memfd_create("test"), "w+b"))
            file.write(content)
            file.seek(0)
            arguments += ["--perms", "0755", "--file", str(file.fileno()), f"{TESTS}/{name}"]
            descriptors.append(file.fileno())
        yield [*arguments, "--remount-ro", TESTS] * bool(tests), descriptors


def _bytes_held(proc: Path) -> int:
    """By the processes that a `/proc` lists: what is resident, and files in memory that belong to no folder."""
    resident, nameless = 0, {}
    for process in proc.glob("[0-9]*"):
        with suppress(OSError):
            resident += int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            for link in (x for x in (process / "fd").iterdir() if str(x.readlink()).startswith("/memfd:")):
                nameless[link.stat().st_ino] = link.stat().st_blocks * 512
    return resident + sum(nameless.values())


class Sandbox:
    def __init__(
        self,
        limits: SandboxConfig,
        image: Path | None = None,
        workdir: str = "/app",
        tests: Mapping[str, bytes] | None = None,
        shown: Sequence[str] = (),
    ) -> None:
        """`tests` are files under `/tests`, and `shown` more of the host's folders. Neither can be written."""
        self.limits, self.workdir, self._image, self._tests, self._shown = limits, workdir, image, tests or {}, shown
        self.death: str | None = None
        """Why it has stopped, through what ran in it. From then on nothing does."""

    async def __aenter__(self) -> Self:
        if not (program := shutil.which("bwrap")):
            raise UserError(f"The model's code runs only in a sandbox, and this machine has no `bwrap`. {_INSTALL}")
        apart = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--new-session"]
        own = ["--uid", "0", "--gid", "0", "--hostname", "sandbox", "--as-pid-1", "--die-with-parent", "--chdir", "/"]
        shown = [word for folder in self._shown for word in ("--ro-bind", folder, folder)]
        # The kernel does not limit root's processes. Another user might not reach the folders that are shown.
        as_nobody = os.geteuid() == 0 and not shown
        user: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if as_nobody else {}
        ours, theirs = socket.socketpair()  # unlike a pipe, it cannot be opened again through /proc
        with theirs, _as_read_only_files(self._tests) as (tests, descriptors):
            self._process = await asyncio.create_subprocess_exec(
                *(program, *apart, *own, *_mounts(self.limits, self._image, [self.workdir]), *shown, *tests),
                *("bash", "-c", _FIRST_PROCESS),
                stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=asyncio.subprocess.PIPE,
                env=_VARIABLES, cwd="/", start_new_session=True, pass_fds=descriptors, **user,
            )  # fmt: skip
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=2 * self.limits.disk_mib * _MIB)
        self._watcher = asyncio.create_task(self._watch_memory())
        try:
            await self._begin()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def _begin(self) -> None:
        limits = self.limits
        sizes = f"-u {limits.processes} -d {limits.memory_mib * 1024} -f {limits.disk_mib * 1024} -c 0"
        if await self.line(f"exec 2>/dev/null; LANG=C; {_NAMES}; ulimit {sizes} && printf ready") != b"ready":
            self._stop("")
            said = await self._process.stderr.read(400) if self._process.stderr else b""
            reason = said.decode(errors="replace").strip() or "its limits cannot be set"
            raise UserError(f"The model's code runs only in a sandbox, and none starts here ({reason}). {_INSTALL}")

    async def __aexit__(self, *_: object) -> None:
        self._watcher.cancel()
        self._writer.transport.abort()
        self._stop("it has been closed")
        await self._process.wait()

    def _stop(self, why: str) -> None:
        self.death = self.death or why
        with suppress(ProcessLookupError):
            self._process.kill()

    async def _watch_memory(self) -> None:
        """The kernel's own limit is for each process alone, and leaves out shared memory."""
        pid = self._process.pid
        while not self.death:
            await asyncio.sleep(_LOOK_SECONDS)
            with suppress(OSError, ValueError):
                first = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
                if _bytes_held(Path(f"/proc/{first}/root/proc")) > self.limits.memory_mib * _MIB:
                    self._stop(f"it took more than {self.limits.memory_mib} MiB of memory")

    async def line(self, text: str, seconds: float = 0, payload: bytes = b"") -> bytes:
        """What the first process prints for a line of ours. It is empty once the sandbox has stopped."""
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
        """In the working folder. A time-out kills every process. `before` is a line for the first process."""
        most, output = self.limits.output_bytes, "/run/output/text"
        # `timeout` ends with 137 as any killed program does, so the clock tells which it was.
        found = await self.line(
            f"{before}; cd {shlex.quote(self.workdir)} || cd /; : >|{output}; text=; began=${{EPOCHREALTIME/.}}\n"
            f"LANG=C.UTF-8 timeout -s KILL {seconds:f} {shlex.join(words)} </dev/null >>{output} 2>&1; code=$?\n"
            f"((${{EPOCHREALTIME/.}} - began < {round(seconds * 1e6)})) || {{ kill -9 -1; code=late; }}\n"
            f'IFS= read -r -d "" -N {most + 1} text <{output}; printf "%s %s" $code "$text"',
            seconds,
        )
        code, _, data = found.partition(b" ")
        text = data[:most].decode(errors="replace") + f"\n[The output is cut at {most} bytes.]" * (len(data) > most)
        if code.isdigit():
            return Ran(int(code), text)
        if code == b"late":
            return Ran(None, f"{text}\n[Killed after {seconds:g} s, with every other process.]".lstrip())
        self._stop("it ceased to answer")
        return Ran(None, f"[The sandbox has stopped: {self.death}.]")

    async def unpack(self, archive: bytes) -> bool:
        """Into the root. False if it does not fit."""
        payload = base64.b64encode(archive)
        unpacking = "{ base64 -d | tar -x -C / --no-same-owner && printf whole; cat >/dev/null; }"
        return await self.line(f"head -c {len(payload)} | {unpacking}", _TRANSFER_SECONDS, payload) == b"whole"

    async def put(self, files: Mapping[str, bytes | Path]) -> None:
        """By their places inside. A path may be a folder."""
        if not await self.unpack(await asyncio.to_thread(archives.pack, files)):
            raise UserError(f"The task's files do not fit in env.sandbox.disk_mib={self.limits.disk_mib}. Raise it.")

    async def take(self, places: Sequence[str]) -> bytes | None:
        """Ends every process, and gives those files as an archive that is safe to unpack. None if it has stopped."""
        names = shlex.join(place.strip("/") for place in places)
        packing = f"tar -c -C / --hard-dereference --ignore-failed-read -- {names} | base64 -w0"
        payload = await self.line(f"kill -9 -1; chmod -R u+rX -- {shlex.join(places)}; {packing}", _TRANSFER_SECONDS)
        return None if self.death else await asyncio.to_thread(archives.cleaned, payload, places)


async def check_sandbox(limits: SandboxConfig) -> None:
    async with Sandbox(limits):
        pass
