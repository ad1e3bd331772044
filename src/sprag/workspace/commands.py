"""Running a workspace's commands: each under a supervisor, in the sandbox, with its writes followed."""

import asyncio
import os
import re
import shlex
import socket
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, cast

from sprag.core.protocols import Output
from sprag.core.run import Run
from sprag.errors import ToolError, UsageError
from sprag.shell.line import parse
from sprag.util.awaiting import entered_in_a_thread
from sprag.util.paths import glob_for, inside, locked, private_folder, workspace_state
from sprag.util.programs import trusted_program
from sprag.workspace import Sandbox
from sprag.workspace.boundary import (
    GIT_BRINGS,
    HOST,
    NETWORK,
    OFFLINE,
    OUTSIDE,
    READ,
    REFUSAL,
    SECRET_GLOBS,
    Policy,
    Tier,
    is_secret,
)
from sprag.workspace.checkpoints import CheckpointStore
from sprag.workspace.denials import explain_denials, loads_files, repositories_missed
from sprag.workspace.git_settings import signing, write_git_settings
from sprag.workspace.home import JAVA_OPTIONS, Home, for_no_terminal
from sprag.workspace.proxy import Asker, Proxy
from sprag.workspace.sandbox import choose_tier
from sprag.workspace.sandbox.linux import Bubblewrap, KeptSandboxes, Namespaces
from sprag.workspace.stand_ins import StandIns, is_dotenv
from sprag.workspace.tool_folders import without_credentials
from sprag.workspace.tracker import Tracker
from sprag.workspace.untracked import Untracked

KEPT_OUTPUT = 8_000_000
MAX_OUTPUT = 256_000_000
_STOP, _DISMISS = b"s", b"d"
NEEDS_APPROVAL = (
    "The sandbox stopped part of this command, because {reason}. "
    "If that is really needed, make the same call again, and the user will be asked."
)
# The command arrives on a descriptor: an argument has a size limit, and `pkill -f` would match it.
_READ_AND_RUN = 'IFS= read -r -d "" -u {0} SPRAG_COMMAND; exec {0}<&-; eval "$SPRAG_COMMAND"'
_A_REFUSAL = re.compile(rf"^[\w./-]+: .*({REFUSAL}|{OFFLINE}|No such file)|EAI_AGAIN", re.MULTILINE)
_LOGINS = (
    ".netrc .git-credentials .pypirc .pgpass .aws/credentials .config/gh/hosts.yml .docker/config.json .kube/config"
)
_NOT_FOR_COMMANDS = re.compile(r"SPRAG_\w+|(ANTHROPIC|OPENAI|OLLAMA)_(API_KEY|AUTH_TOKEN)")


class Capture:
    """The head and the tail of a stream of any length."""

    def __init__(self) -> None:
        self.head = bytearray()
        self.tail = bytearray()
        self.size = self.taken = 0

    async def read(self, stream: asyncio.StreamReader) -> None:
        while self.size - self.taken < MAX_OUTPUT and (chunk := await stream.read(1 << 20)):
            self.size += len(chunk)
            (self.head if len(self.head) < KEPT_OUTPUT // 2 else self.tail).extend(chunk)
            del self.tail[: -KEPT_OUTPUT // 2]

    def text(self) -> str:
        lost = self.size - self.taken - len(self.head) - len(self.tail)
        gap = f"\n[... {lost:,} bytes left out ...]\n".encode() if lost else b""
        return (self.head + gap + self.tail).decode(errors="replace")

    def has(self, text: str) -> bool:
        return any(text.encode(errors="replace") in part for part in (self.head, self.tail))

    def take(self) -> str:
        """The text since the last time."""
        text, self.taken, self.head, self.tail = self.text(), self.size, bytearray(), bytearray()
        return text


@dataclass
class Invocation:
    """A line of bash, and how to run it. With `errors_apart`, stderr goes to the output's `errors`.

    `ask` is for a host that isn't allowed yet. While it runs, the fields from `printed` on show how it goes.
    """

    command: str
    timeout: float
    args: Sequence[str] = ()
    stdin: str = ""
    folder: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    read_only: bool = False
    errors_apart: bool = False
    permits: Collection[str] = ()
    ask: Asker | None = None
    is_a_job: bool = False
    printed: Capture = field(default_factory=Capture)
    observer: "Tracker | Untracked | None" = None
    proxy: Proxy | None = None
    pid: int = 0


class Shell:
    """What a run's commands share: the tier, the namespaces, the home folder and the background `jobs`."""

    def __init__(self, sandbox: Sandbox, store: CheckpointStore, scratch: Path, displaced: Path) -> None:
        self.sandbox = sandbox
        self.barred_hosts: set[str] = set()
        self.jobs: dict[int, Any] = {}  # each a `Job`, which is defined in terms of this module
        self._store, self._boundary = store, store.boundary
        self._scratch, self._displaced = scratch, displaced
        self._held = ExitStack()
        self._turn = threading.Lock()

    def close(self) -> None:
        with self._turn:
            self._held.close()

    def prepare(self) -> None:
        """Choose the sandbox and set it up ahead of the first command, which reports any failure."""
        with suppress(UsageError):
            self._bash, self._environment  # noqa: B018

    @cached_property
    def tier(self) -> Tier:
        return choose_tier(self.sandbox.tier, self._boundary.root)

    @property
    def tracks_writes(self) -> bool:
        """Whether each write of a command is known before it happens."""
        with suppress(UsageError):
            return self.tier.tracks_writes
        return False

    @cached_property
    def namespaces(self) -> Namespaces | None:
        if isinstance(self.tier, Bubblewrap) and self.tier.has_namespaces:
            try:
                return self._held.enter_context(closing(Namespaces(self.tier)))
            except OSError as error:
                raise UsageError(f"The sandbox could not be set up: {error}. `sprag doctor` may say why.") from None
        return None

    @cached_property
    def _kept(self) -> KeptSandboxes:
        assert isinstance(self.tier, Bubblewrap)
        return self._held.enter_context(closing(KeptSandboxes(self.tier)))

    @cached_property
    def home(self) -> Home:
        boundary, kept = self._boundary, private_folder(workspace_state(self._boundary.root) / "home")
        try:
            self._held.enter_context(locked(kept / "lock"))
        except BlockingIOError:
            kept = self._scratch / "kept"  # Another run has them, and overlays can't be shared.
        home = Home(self._scratch, kept, boundary, self.tier, self.namespaces)
        found = [glob_for(path, boundary.repository.root) for path in boundary.secret_files() if not is_secret(path)]
        boundary.readable += write_git_settings(home.folder, self._git_settings, [*SECRET_GLOBS, *found])
        return home

    @cached_property
    def _git_settings(self) -> list[tuple[str, str, str]]:
        return self._boundary.repository.settings()

    @cached_property
    def _bash(self) -> str:
        return trusted_program("bash", self._boundary.root) or "/bin/bash"

    @cached_property
    def _environment(self) -> dict[str, str]:
        boundary = self._boundary
        variables = self.home.environment(boundary.project, self.sandbox)
        variables |= self._held.enter_context(
            signing(boundary.repository, self._git_settings, boundary.temporary / ".sign")
        )
        # A socket's path has room for a hundred characters.
        return variables | {"TMPDIR": "/tmp" if isinstance(self.tier, Bubblewrap) else str(boundary.temporary)}

    @cached_property
    def _stand_ins(self) -> StandIns:
        return self._held.enter_context(closing(StandIns(self._scratch / "stand-ins")))

    def real_name(self, name: str) -> str:
        """Where a path that a command would use really is: under bubblewrap, /tmp is the run's own."""
        path, boundary = Path(os.path.normpath(name)), self._boundary
        if name.startswith("/tmp/") and not inside(path, [*boundary.writable, *boundary.readable]):
            own = boundary.temporary / path.relative_to("/tmp")
            is_the_users = os.path.lexists(Path(*path.parts[:3])) and not own.is_file()
            return str(own) if isinstance(self.tier, Bubblewrap) and not is_the_users else name
        return name

    async def run(self, call: Invocation) -> Output:
        if "\0" in call.command:
            raise ToolError("The command holds a NUL character, which no shell can take.")
        tier, policy, variables = await asyncio.to_thread(self._setting_for, call)
        authorship = None if call.read_only else self._store.by_jobs if call.is_a_job else self._store.authorship
        if tier.tracks_writes:
            call.observer = Tracker(policy, tier, authorship)
        else:
            call.observer = Untracked(
                policy, tier, authorship, self._scratch, self._displaced, parse(call.command), call.is_a_job
            )
        async with AsyncExitStack() as held:
            if policy.namespaces and not policy.network:
                assert self.namespaces
                call.proxy = Proxy(
                    self.namespaces, partial(self._hosts, call.permits), call.command, self.barred_hosts, call.ask
                )
                variables = _through(await held.enter_async_context(call.proxy.serving()), variables)
            elif policy.network:
                variables = _users_proxies() | variables
            output = await self._start(call, tier, policy, variables)
        return self._explained(output, call, tier, policy)

    def _setting_for(self, call: Invocation) -> tuple[Tier, Policy, dict[str, str]]:
        """The tier, the policy and the environment. Commands that run side by side take turns here."""
        with self._turn:
            if OUTSIDE not in call.permits:
                variables = dict(self._environment)  # This sets up the home folder, which the policy shows.
                return self.tier, self._policy(call, self.tier), variables
            self._boundary.masked_too = [*self.home.withheld, *(Path.home() / name for name in _LOGINS.split())]
            self._boundary.secret_values()
            return Tier(), self._policy(call, Tier()), _users_environment()

    async def _start(self, call: Invocation, tier: Tier, policy: Policy, variables: Mapping[str, str]) -> Output:
        assert call.observer
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        # The project's variables are set inside, since one such as LD_PRELOAD would also reach the supervisor.
        own = {} if OUTSIDE in call.permits else self.sandbox.variables
        exports = "".join(f"export {shlex.quote(f'{name}={value}')}; " for name, value in own.items())
        async with AsyncExitStack() as held:
            held.enter_context(ours)
            last = await held.enter_async_context(AsyncExitStack())
            tracker, if_orphaned, more = await held.enter_async_context(call.observer.observing())
            policy, env = replace(policy, tracker=tracker), {**variables, **more, **call.env}
            with theirs, ExitStack() as passed:
                source = passed.enter_context(self._holding(exports + call.command)).fileno()
                argv = [self._bash, "-c", _READ_AND_RUN.format(source), "bash", *call.args]
                stdin = passed.enter_context(self._holding(call.stdin))
                pipes = [await _pipe(held, passed) for _ in range(2 if call.errors_apart else 1)]
                streams = {0: stdin.fileno(), 1: pipes[0][1], 2: pipes[-1][1]}
                if isinstance(tier, Bubblewrap) and tier.tracks_writes:
                    sandbox = await held.enter_async_context(self._kept.lent(policy))
                    sandbox.start(argv, policy, env, theirs.fileno(), streams | {source: source})
                    call.pid = sandbox.pid
                else:
                    launch = await held.enter_async_context(entered_in_a_thread(tier.wrap(argv, policy)))
                    process = await asyncio.create_subprocess_exec(
                        *launch.supervised(theirs.fileno(), if_orphaned),
                        cwd=policy.folder,
                        env=env,
                        stdin=streams[0],
                        stdout=streams[1],
                        stderr=streams[2],
                        pass_fds=[theirs.fileno(), source, *launch.descriptors, *launch.namespaces],
                        start_new_session=True,
                    )
                    call.pid = process.pid
                    # The supervisor stays until all is put back, to do that itself if this process dies first.
                    last.push_async_callback(process.wait)
                    last.callback(_tell_supervisor, ours, _STOP + _DISMISS)
            return await _finish([reader for reader, _ in pipes], ours, call)

    def _hosts(self, permits: Collection[str]) -> list[str]:
        named = [it.removeprefix(HOST) for it in (*permits, *self._boundary.granted) if it.startswith(HOST)]
        return [*self.sandbox.hosts, *named]

    def _policy(self, call: Invocation, tier: Tier) -> Policy:
        boundary, is_outside = self._boundary, OUTSIDE in call.permits
        # What git does to protected files is checked afterwards, which takes a checkpoint.
        lends = GIT_BRINGS in call.permits and self._store.authorship is not None
        if lends and not tier.tracks_writes:
            lends = any(part.brings_files for part in parse(call.command).commands)
        lends = lends and os.path.lexists(boundary.repository.root / ".git")
        policy = boundary.policy(tier, call.permits, read_only=call.read_only, lends=lends)
        is_visible = call.folder and inside(call.folder, [*policy.writable, *policy.readable])
        network = self.sandbox.network or NETWORK in call.permits or is_outside
        secrets = [path for path in policy.hidden if inside(path, [boundary.project, boundary.root]) and path.is_file()]
        return replace(
            policy,
            folder=call.folder if call.folder and is_visible else boundary.root,
            network=network,
            namespaces=self.namespaces.to_enter(network=network) if self.namespaces and not is_outside else (),
            root_of_views=self.namespaces.root if self.namespaces else "",
            stand_ins=self._stand_ins.of(secrets) if secrets and isinstance(tier, Bubblewrap) else {},
            links=_links_to(boundary.project, policy),
            aliases=frozenset(
                key.removeprefix("alias.") for _, key, _ in self._git_settings if key.startswith("alias.")
            ),
            # A job lasts long enough for an editor to replace a hidden file, which ends the mount on it.
            unreadable=[*policy.unreadable, *(secrets if call.is_a_job else ())],
            # With the user's rights, git changes its own settings as it would for them.
            protected=[it for it in policy.protected if not (is_outside and inside(it, boundary.repositories))],
        )

    def _explained(self, output: Output, call: Invocation, tier: Tier, policy: Policy) -> Output:
        assert call.observer
        root, spared = self._boundary.root, ", and ".join(list(call.observer.spared)[:3])
        notes = [*call.observer.notes(root), *(call.proxy.notes if call.proxy else ())]
        loaded = {*call.observer.unread, *(self._stand_ins.newly_read() if policy.stand_ins else ())}
        paths = [path for path in sorted(loaded) if is_dotenv(path) and not self._boundary.is_denied(path)]
        if paths and not loads_files(parse(call.command)):
            paths = []
        # A shell line can succeed as a whole although one of its commands was refused.
        may_be_denied = tier.name != "off" and (
            output.exit_code != 0 or _A_REFUSAL.search(output.text[:5000] + output.text[-5000:])
        )
        paths += repositories_missed(output, parse(call.command), policy) if may_be_denied else []
        wanted = (*self.wanted_by(call), *(f"{READ}{path}" for path in paths))
        if spared:
            notes.append(NEEDS_APPROVAL.format(reason=spared))
        elif may_be_denied and not (notes or wanted):
            notes += explain_denials(output, policy, root, self.home.path, tier)
        return replace(
            output,
            notes=(*output.notes, *notes),
            needs_approval=spared,
            wanted=wanted,
            has_reached_out=bool(call.proxy and call.proxy.has_connected),
        )

    def wanted_by(self, call: Invocation) -> list[str]:
        """The permits for the hosts that a command has been refused so far."""
        return [f"{HOST}{name}" for name in call.proxy.unasked] if call.proxy else []

    @contextmanager
    def _holding(self, text: str) -> Iterator[IO[bytes]]:
        """A file to read the text from. Given an empty one, `rg` would search that and not the folder."""
        with tempfile.TemporaryFile(dir=self._boundary.temporary) if text else open(os.devnull, "r+b") as file:
            file.write(text.encode(errors="replace"))
            file.seek(0)
            yield file


def shell_of(run: Run) -> Shell:
    return cast(Shell, run.files.shell)


def _users_environment() -> dict[str, str]:
    return for_no_terminal({name: value for name, value in os.environ.items() if not _NOT_FOR_COMMANDS.fullmatch(name)})


def _users_proxies() -> dict[str, str]:
    names = [name for name in os.environ if re.fullmatch(r"(?i)(https?|all|no)_proxy", name)]
    return {name: without_credentials(os.environ[name]) for name in names}


def _through(proxy: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    port = proxy["http_proxy"].rpartition(":")[2]
    java = [f"-D{kind}.proxyHost=127.0.0.1 -D{kind}.proxyPort={port}" for kind in ("http", "https")]
    options = " ".join([*java, "-Daether.connector.http.useSystemProperties=true"])
    return {**variables, **proxy, **{name: f"{variables[name]} {options}" for name in JAVA_OPTIONS}}


def _links_to(project: Path, policy: Policy) -> dict[Path, Path]:
    """The links by which the user reaches the project and their home folder. A command may be told those paths."""
    links, shown = dict[Path, Path](), [*policy.writable, *policy.readable]
    for path, real in ((Path(os.environ.get("PWD", "/")), project), (Path.home(), Path.home().resolve())):
        if path.is_absolute() and inside(path.resolve(), [real]):
            links |= {it.parent.resolve() / it.name: it.resolve() for it in (path, *path.parents) if it.is_symlink()}
    return {link: target for link, target in links.items() if not inside(link, shown)}


async def _pipe(held: AsyncExitStack, passed: ExitStack) -> tuple[asyncio.StreamReader, int]:
    """The two ends of a pipe. The one to write to is closed with `passed`."""
    (reading, writing), reader = os.pipe(), asyncio.StreamReader(limit=1 << 20)
    passed.callback(os.close, writing)
    protocol, file = asyncio.StreamReaderProtocol(reader), open(reading, "rb", buffering=0)  # noqa: SIM115
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, file)
    held.callback(transport.close)
    return reader, writing


async def _finish(pipes: Sequence[asyncio.StreamReader], line: socket.socket, call: Invocation) -> Output:
    """Wait for the shell to exit. However this ends, none of the command's processes is left."""
    out, errors, began = call.printed, Capture(), time.monotonic()
    reading = [asyncio.create_task(capture.read(pipe)) for capture, pipe in zip((out, errors), pipes, strict=False)]
    # A command may close its output and go on, so only its exit code is the end, or else too much output.
    exiting = asyncio.create_task(asyncio.get_running_loop().sock_recv(line, 16))
    done = False
    try:
        while (
            not done
            and (left := began + call.timeout + (call.proxy.waited if call.proxy else 0) - time.monotonic()) > 0
        ):
            awaited = [exiting, *(task for task in reading if not task.done())]
            await asyncio.wait(awaited, timeout=min(max(left, 0.05), 3600), return_when=asyncio.FIRST_COMPLETED)
            done = exiting.done() or max(out.size - out.taken, errors.size) >= MAX_OUTPUT
    finally:
        _tell_supervisor(line, _STOP)
        status = await exiting
        await asyncio.wait(reading, timeout=1)
        for task in reading:
            task.cancel()
        await asyncio.wait(reading)
    if done and max(out.size - out.taken, errors.size) < MAX_OUTPUT:
        return Output(int(status) if status else 137, out.text(), (), errors.text())
    why = (
        f"was ended for printing over {MAX_OUTPUT:,} bytes"
        if done
        else f"timed out after {call.timeout:g} s and was ended"
    )
    return Output(None, out.text(), (f"The command {why}.",), errors.text())


def _tell_supervisor(line: socket.socket, word: bytes) -> None:
    with suppress(OSError):
        line.send(word)
