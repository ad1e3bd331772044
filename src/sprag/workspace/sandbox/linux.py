"""The bubblewrap tier, which shows only what is allowed, and how both Linux tiers confine a command."""

import asyncio
import errno
import marshal
import os
import socket
import stat
import subprocess
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING

from sprag.errors import ToolError
from sprag.util.paths import inside
from sprag.util.programs import script
from sprag.workspace.boundary import Launch, Policy, Tier
from sprag.workspace.sandbox.seccomp import Tracked, UnixSockets, seccomp_filter

if TYPE_CHECKING:
    from landlockpy import AccessFS, Ruleset

_ISOLATION = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
_HOLDER = script(Path(__file__).with_name("holder.py"))
_MOST_KEPT = 3
_LISTENING = "0A"
_CONFINE = script(Path(__file__).with_name("confine.py"))
# The first version of Landlock that controls connections to Unix sockets.
_UNIX_SOCKET_ABI = 9


@cache
def abi() -> int:
    import landlockpy

    return landlockpy.abi_version() if landlockpy.supported() else 0


def confined(argv: Sequence[str], policy: Policy, ruleset: "Ruleset | None", *, internet: bool) -> Launch:
    tracked: Tracked = "nothing" if policy.tracker < 0 else "reads too" if policy.unreadable else "writes"
    unix: UnixSockets = "any" if abi() >= _UNIX_SOCKET_ABI else "none" if policy.tracker < 0 else "tracked"
    rules = seccomp_filter(internet=internet, unix=unix, tracked=tracked).hex()
    descriptors = [ruleset.fileno() if ruleset else -1, policy.tracker]
    return Launch([*_CONFINE, *map(str, descriptors), rules, *argv], [it for it in descriptors if it >= 0])


@contextmanager
def _own_unix_sockets_only(policy: Policy) -> Iterator["Ruleset | None"]:
    """A ruleset for bubblewrap, whose mounts don't stop a connection. On older kernels the tracker does."""
    from landlockpy import AccessFS, AccessNet, Ruleset, Scope

    if abi() < _UNIX_SOCKET_ABI:
        yield None
        return
    rights = AccessFS.RESOLVE_UNIX | AccessFS.REFER
    with Ruleset(handled_fs=rights, handled_net=AccessNet.NONE, scoped=Scope.ABSTRACT_UNIX_SOCKET) as ruleset:
        # Any ruleset forbids moves between folders, except where it allows them.
        for folder in (*policy.writable, *(Path(f"{policy.root_of_views}{it}") for it in policy.views.values())):
            allow(ruleset, folder, AccessFS.REFER)
        # A job's sockets may be there. The rule would also cover whatever of the user's is mounted below it.
        if not any(inside(path, [Path("/tmp")]) for path in (*policy.writable, *policy.readable)):
            allow(ruleset, policy.temporary, rights)
        yield ruleset


class Bubblewrap(Tier):
    name = "bubblewrap"

    def __init__(self, program: str) -> None:
        self.program = program

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        with _own_unix_sockets_only(policy) as ruleset:
            inner = confined(argv, policy, ruleset, internet=True)
            argv = [*self.command(policy), "--chdir", str(policy.folder), "--", *inner.argv]
            yield Launch(argv, inner.descriptors, policy.namespaces)

    def command(self, policy: Policy) -> list[str]:
        network = ["--share-net"] if policy.network or policy.namespaces else []
        return [self.program, *_ISOLATION, *network, *_mounts(policy)]

    def cannot_protect(self, policy: Policy) -> list[Path]:
        return [path for path in policy.protected if not _can_mount(path)]


def _can_mount(path: Path) -> bool:
    """Whether to mount on a path. That would create a missing one, and expose whatever a link leads to."""
    return os.path.exists(path) and path.resolve() == path


def _mounts(policy: Policy) -> list[str]:
    mounts = {path: ["--bind", str(source)] for path, source in policy.views.items()}
    for path in policy.readable:
        shown_already = inside(path.parent, [*policy.writable, *policy.readable]) and not inside(path, policy.hidden)
        if not shown_already and path not in policy.views:
            mounts[path] = ["--ro-bind-try", str(path)]
    read_only = [path for path in policy.protected if _can_mount(path)]
    # A mount point can't be renamed, so the folders above a protected file can't be swapped for copies.
    pinned = [folder for path in read_only for folder in path.parents if inside(folder, policy.writable)]
    mounts |= {path: ["--bind", str(path)] for path in (*policy.writable, *pinned) if not inside(path, read_only)}
    mounts |= {path: ["--ro-bind", str(path)] for path in read_only}
    mounts |= {path: ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull] for path in policy.hidden}
    mounts |= {path: ["--ro-bind", str(source)] for path, source in policy.stand_ins.items()}
    for link, target in policy.links.items():
        behind = {target / path.relative_to(link): mounts.pop(path) for path in list(mounts) if inside(path, [link])}
        mounts = behind | mounts | {link: ["--symlink", str(target)]}
    # Mount points in a private folder get one of their own, or a write beside the workspace would seem to succeed.
    for private in (Path("/tmp"), *islice(policy.views, 1)):
        for path in [path for path in mounts if inside(path.parent.parent, [private])]:
            top = private / path.relative_to(private).parts[0]
            if private.name == "tmp" or (inside(path, policy.writable) and top.name[0] != "."):
                mounts.setdefault(top, ["--tmpfs"])

    options = ["--dev", "/dev", "--proc", "/proc", "--bind", str(policy.temporary), "/tmp"]
    for path in sorted(mounts):
        options += [*mounts[path], str(path)]
    for path in [*(path for path in mounts if mounts[path] == ["--tmpfs"]), Path("/")]:
        options += ["--remount-ro", str(path)]
    return options


class KeptSandboxes:
    """Sandboxes that have run a command and can run another, since a new one costs many times what a command does."""

    def __init__(self, bubblewrap: Bubblewrap) -> None:
        self._bubblewrap = bubblewrap
        self._idle: list[tuple[object, KeptSandbox]] = []

    @asynccontextmanager
    async def lent(self, policy: Policy) -> AsyncIterator["KeptSandbox"]:
        """A sandbox with just this policy's mounts, and nothing running in it."""
        key = _what_is_mounted(policy)
        sandbox = next((sandbox for mounted, sandbox in self._idle if mounted == key and sandbox.is_alive), None)
        self._idle = [pair for pair in self._idle if pair[1] is not sandbox]
        if sandbox is None:
            sandbox = KeptSandbox(await asyncio.to_thread(self._bubblewrap.command, policy), policy.namespaces)
        try:
            await sandbox.ready()
            yield sandbox
        except BaseException:
            sandbox.close()
            raise
        self._idle.append((key, sandbox))
        if len(self._idle) > _MOST_KEPT:
            self._idle.pop(0)[1].close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


def _what_is_mounted(policy: Policy) -> object:
    """All that the mounts follow from. One is lost when its file is replaced, so this tells which file each path is."""

    def identity(path: Path, *, is_covered: bool) -> tuple[object, ...]:
        try:
            status = os.stat(path)
        except OSError:
            return (path,)
        # A folder that is only shown keeps its inode, which any other path may pass on to a new file.
        changed = status.st_ctime_ns if is_covered or not stat.S_ISDIR(status.st_mode) else 0
        return path, status.st_dev, status.st_ino, changed, path.is_symlink()

    shown, covered = (policy.writable, policy.readable, policy.views.values()), (policy.hidden, policy.protected)
    paths = [{identity(path, is_covered=False) for path in group} for group in shown]
    paths += [{identity(path, is_covered=True) for path in group} for group in covered]
    return paths, policy.stand_ins, policy.links, policy.network, policy.namespaces


class KeptSandbox:
    """Its first process, in `confine.py`, starts each command and ends all that is left of it."""

    def __init__(self, bubblewrap: Sequence[str], namespaces: Sequence[int]) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._is_ready = False
        # The source comes on stdin, so that `pgrep -f` in the sandbox finds no word of it.
        first = [*_CONFINE[:-1], "exec(open(0).read())", str(theirs.fileno())]
        with theirs, _in_memory(_CONFINE[-1].encode()) as source:
            self._process = subprocess.Popen(
                Launch([*bubblewrap, "--as-pid-1", "--chdir", "/", "--", *first], (), namespaces).supervised(),
                pass_fds=[theirs.fileno(), *namespaces],
                env={},
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def ready(self) -> None:
        if not (self._is_ready or await asyncio.get_running_loop().sock_recv(self._control, 8)):
            said = self._process.communicate()[1].decode(errors="replace").strip()
            raise ToolError(f"The command did not run, because the sandbox could not be set up: {said}")
        self._is_ready = True

    def start(
        self, argv: Sequence[str], policy: Policy, env: Mapping[str, str], line: int, descriptors: Mapping[int, int]
    ) -> None:
        """Start a command, with `descriptors` under the numbers of their keys. Its exit code comes on `line`."""
        with _own_unix_sockets_only(policy) as ruleset:
            launch = confined(argv, policy, ruleset, internet=True)
            given = {**descriptors, **{number: number for number in launch.descriptors}}
            request = (list(given), str(policy.folder), dict(env), list(launch.argv[len(_CONFINE) :]))
            with _in_memory(marshal.dumps(request)) as file:
                socket.send_fds(self._control, [b"c"], [line, file.fileno(), *given.values()])

    def close(self) -> None:
        self._control.close()
        if self.is_alive:
            self._process.terminate()
        self._process.wait()
        assert self._process.stderr
        self._process.stderr.close()


@contextmanager
def _in_memory(data: bytes) -> Iterator[IO[bytes]]:
    with open(os.memfd_create("sprag"), "w+b") as file:
        file.write(data)
        file.seek(0)
        yield file


def allow(ruleset: "Ruleset", path: Path, rights: "AccessFS") -> None:
    from landlockpy import AccessFS

    on_files = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.EXECUTE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
    with suppress(FileNotFoundError, PermissionError):
        ruleset.allow_path(path, rights if path.is_dir() else rights & on_files)


class Namespaces:
    """A network and mounts for one run. Each command's sandbox starts inside them, so all share one loopback."""

    def __init__(self, bubblewrap: Bubblewrap) -> None:
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._turn = threading.Lock()
        options = ["--unshare-user", "--unshare-net", "--cap-add", "ALL", "--dev-bind", "/", "/"]
        with theirs:
            self._holder = subprocess.Popen(
                [bubblewrap.program, *options, *_HOLDER, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._descriptors: list[int] = []
        try:
            self._descriptors = self._ask("open", *(f"/proc/self/ns/{name}" for name in ("user", "mnt", "net")), "/")
        except OSError:
            self.close()
            raise
        # Ahead of a path, this leads to what is mounted there.
        self.root = f"/proc/self/fd/{self._descriptors[3]}"

    def to_enter(self, *, network: bool) -> list[int]:
        """The namespaces' descriptors. A command that has the user's network stays out of the run's."""
        return self._descriptors[:2] if network else self._descriptors[:3]

    def overlay(self, lower: Path, changes: Path, work: Path, target: Path) -> bool:
        """Show a folder with every write going to `changes`. Return whether the file systems allow that."""
        with suppress(OSError):
            self._ask("overlay", lower, changes, work, target)
            return True
        return False

    def bind(self, source: Path, target: Path) -> None:
        self._ask("bind", source, target)

    def new_socket(self, family: int = socket.AF_INET) -> socket.socket:
        """A socket of the run's network, for use out here."""
        made = socket.socket(fileno=self._ask("socket", str(int(family)))[0])
        made.setblocking(False)
        return made

    def listening(self) -> dict[str, int]:
        """The port of each TCP listener, by its inode."""
        ports: dict[str, int] = {}
        for table in ("tcp", "tcp6"):
            with suppress(OSError), open(self._ask("open", f"/proc/self/net/{table}")[0]) as file:
                rows = [line.split() for line in file]
                ports |= {row[9]: int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
        return ports

    def close(self) -> None:
        self._line.close()
        for descriptor in self._descriptors:
            os.close(descriptor)
        self._holder.wait()

    def _ask(self, *words: str | Path) -> list[int]:
        with self._turn:
            self._line.send(b"\0".join(map(os.fsencode, words)))
            answer, descriptors, _, _ = socket.recv_fds(self._line, 16, 4)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if answer != b"0":
            raise OSError(int(answer or errno.EPIPE), "the run's namespaces")
        return descriptors
