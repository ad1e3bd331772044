"""One boundary for the shell and the file tools: what may be written, what read, and what is hidden."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pathspec import GitIgnoreSpec

from sprag.core.messages import Call
from sprag.errors import ToolError, UsageError
from sprag.util.git import Repository, steering_files_of_nested
from sprag.util.paths import (
    HARNESS_FILES,
    child,
    from_root,
    inside,
    matcher,
    prefixes,
    state_folder,
)
from sprag.util.programs import SUPERVISOR
from sprag.util.text import as_text, clip, passwords_in, secrets_among, values_in
from sprag.workspace import toolchains
from sprag.workspace.survey import matching, survey

TierName = Literal["auto", "bubblewrap", "landlock", "sandbox-exec", "off"]

_SECRET_FILES = (
    ".env .env.* *.env .envrc .netrc .pypirc .git-credentials .pgpass .htpasswd *.tfstate *.tfstate.backup "
    "id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx kubeconfig master.key "
    "**/.aws/credentials **/.kube/config **/.docker/config.json **/.cargo/credentials*"
)
SECRET_GLOBS = (
    *_SECRET_FILES.split(),
    *(f"!{glob}" for word in ("example", "sample", "template", "dist") for glob in (f".env*.{word}", f"{word}.env")),
)
_secret_names = matcher(SECRET_GLOBS)
_MAY_BE_SECRET = re.compile(r"env|^\.|^id_|\.p12|\.pfx|tfstate|config|credentials|^master")
# Files with these names are secret only if they hold a key or a token.
_MAY_HOLD_A_KEY = re.compile(
    r"\.(pem|key|p8|ppk|npmrc)$|^id_|^[^.]*key[^.]*$|\.(tf)?vars$|^\.yarnrc"
    r"|(key|cred|secret|account|auth|token).*\.(json|ya?ml|toml|ini|cfg|conf|properties|txt|csv)$"
)
_A_KEY = re.compile(rb"PRIVATE KEY( BLOCK)?-----|PuTTY-User-Key|_(auth\w*|password) *= *[^\s$]|\A[0-9a-f]{32}\s*\Z")
_A_CREDENTIAL = re.compile(
    rb"""(?im)(secret|token|password|api_?key|access_key)["']?[ \t]*[:=][ \t]*["']?(?=[^\s"']{0,60}\d)[\w+/!@#.-]{10}"""
    rb"|secret access key"
)
# The permits that a check can give a call. With MAY_ASK, a command waits while a person is asked about a host.
DESTROY, ASKED_PATHS, GIT_BRINGS, MAY_ASK = "destroy", "asked paths", "git brings", "may ask"
NETWORK, OUTSIDE = "network", "outside"
# These start the permits that name something, as in "host:example.com" and "read:/src/other-project".
HOST, READ = "host:", "read:"
# Stands in for a call that has yet to be approved, to learn where it would write.
IF_APPROVED = Call("", "", approved=True, permits=(ASKED_PATHS,))
_PART_OF_HARNESS = "it is part of the harness that you work in"


REFUSAL = r"Read-only file system|Permission denied|Operation not permitted|Device or resource busy|EACCES|EROFS"
OFFLINE = (
    r"Network is unreachable|failure in name resolution|Could not resolve|Name or service not known|EAI_AGAIN|"
    r"ENOTFOUND|ENETUNREACH|dns error|UnknownHostException|"
    r"Temporary failure resolving|nodename nor servname"
)


@dataclass(frozen=True)
class Sandbox:
    """How far the sandbox is widened: `hosts` to reach, folders to `read` or `write`, variables to pass on in `env`.

    `variables` are set for each command. Without `outside`, not even an approval lets a command leave the sandbox.
    If the project is a copy, `original` is the user's own.
    """

    network: bool = False
    read: Sequence[str | Path] = ()
    write: Sequence[str | Path] = ()
    env: Sequence[str] = ()
    tier: TierName = "auto"
    hosts: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    outside: bool = True
    original: Path | None = None


@dataclass(frozen=True)
class PathRule:
    """Keeps the agent from writing the paths that match a glob, and if it `hides` them, from reading them.

    The glob is gitignore-style, from `base`. If the rule `asks`, a call with the permit for that is let through.
    """

    base: Path
    glob: str
    hides: bool
    asks: bool
    reason: str

    @cached_property
    def _spec(self) -> GitIgnoreSpec:
        return matcher(self.glob)

    def matches(self, path: str | Path) -> bool:
        [base] = prefixes([self.base])
        name = f"{path}/" if os.path.isdir(path) else str(path)
        return name.startswith(base) and self._spec.match_file(name.removeprefix(base))


@dataclass(frozen=True)
class Policy:
    """The boundary for one command, as the tiers take it. `hidden` and `protected` override the folders.

    A tier that mounts shows each of `views` and `stand_ins` at its key, adds the `links`, and starts in the run's
    `namespaces`. The rest is for the tracker, which listens at the descriptor `tracker`, if there is one. Only git may
    write what is `lent`, and nothing may open what is `unreadable`. Destroying the files of `repositories` takes a
    permit. `before_writing` may redirect a write outside the writable folders. `aliases` are git's.
    """

    writable: Sequence[Path]
    readable: Sequence[Path]
    hidden: Sequence[Path]
    protected: Sequence[Path]
    temporary: Path
    folder: Path
    network: bool
    views: Mapping[Path, Path] = field(default_factory=dict)
    root_of_views: str = ""
    stand_ins: Mapping[Path, Path] = field(default_factory=dict)
    links: Mapping[Path, Path] = field(default_factory=dict)
    namespaces: Sequence[int] = ()
    tracker: int = -1
    before_writing: Callable[[str], bool] | None = None
    aliases: frozenset[str] = frozenset()
    lent: Sequence[Path] = ()
    unreadable: Sequence[Path] = ()
    repositories: Sequence[Path] = ()
    rules: Sequence[PathRule] = ()
    permits: Collection[str] = ()


@dataclass(frozen=True)
class HomeFolders:
    """The user's `tools`, which the file tools can read, and how commands get them: see `Policy`."""

    tools: Sequence[Path] = ()
    writable: Sequence[Path] = ()
    readable: Sequence[Path] = ()
    views: Mapping[Path, Path] = field(default_factory=dict)
    before_writing: Callable[[str], bool] | None = None


class OutOfReach(ToolError):
    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


class Access(NamedTuple):
    """What a command is about to do at a path. One that is to "replace" it has the `source` that is moved there."""

    kind: str
    path: str
    source: str = ""


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    descriptors: Sequence[int] = ()
    namespaces: Sequence[int] = ()

    def supervised(self, line: int = -1, if_orphaned: Sequence[str] = ()) -> list[str]:
        """The command under a supervisor, whose own source explains the rest."""
        namespaces = " ".join(map(str, self.namespaces))
        return [*SUPERVISOR, str(line), namespaces, str(len(if_orphaned)), *if_orphaned, *self.argv]


class Tier:
    """A way to confine a command. This base confines nothing, and is what `--without sandbox` gives."""

    name = "off"
    has_loopback = True
    # Whether a run's commands can share a network and mounts of their own: for jobs, the proxy and the home folder.
    has_namespaces = False
    hides_in_the_workspace = True
    tracks_writes = False

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        yield Launch(argv)

    def cannot_protect(self, policy: Policy) -> list[Path]:
        """The protected paths that must be checked after the command, and put back."""
        return list(policy.protected)


def is_secret(path: str | Path) -> bool:
    """Whether a file is secret by its name."""
    folder, name = os.path.split(str(path).lower())
    # A folder named .env is a virtualenv, and what is in it is no secret.
    own = name if "env" in os.path.basename(folder) else f"{os.path.basename(folder)}/{name}".lstrip("/")
    return bool(_MAY_BE_SECRET.search(name)) and _secret_names.match_file(own)


def holds_secrets(path: str | Path) -> bool:
    """Whether a file is secret by its name, or by what is in it."""
    name = str(path).rpartition("/")[2].lower()  # This is asked of every file in the project.
    if _MAY_BE_SECRET.search(name) and is_secret(path):
        return not os.path.isdir(path)
    if not (_MAY_HOLD_A_KEY.search(name) and os.path.isfile(path)):
        return False
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(20_000)
        return b"\0" not in start and bool(_A_KEY.search(start) or _A_CREDENTIAL.search(start))
    return False


def likely_path(path: Path, root: Path) -> str:
    """What an outside path may have meant: its longest ending that starts in the workspace, or else its name."""
    parts = path.parts[1:]
    starts = (index for index, part in enumerate(parts) if os.path.lexists(root / part))
    return "./" + "/".join(parts[next(starts, -1) :])


def check_workspace(root: Path) -> None:
    if not root.is_dir():
        raise UsageError(f"The workspace {root} is not a folder.")
    if Path.home().resolve().is_relative_to(root):
        raise UsageError(f"The workspace {root} would open your whole home folder. Work in a project's folder.")
    if state_folder().is_relative_to(root):
        raise UsageError(f"The workspace {root} holds Sprag's own state. Set SPRAG_HOME to a folder outside it.")


class Boundary:
    def __init__(self, root: Path, project: Path, sandbox: Sandbox, temporary: Path, outputs: Path) -> None:
        self.root, self.project = root, project
        self.repository = Repository.at(project if root.is_relative_to(project) else root)
        self.writable = [root, temporary, *self.repository.folders, *_folders(sandbox.write, project)]
        self.readable = [
            *toolchains.system_folders(),
            *toolchains.toolchain_folders(project, root),
            *([project] if child(project, ".git") or child(project, "sprag.toml") else []),
            # Unless git can see these, it takes the user's other worktrees for deleted, and prunes them.
            *self.repository.worktree_links(),
            *self.repository.borrowed_objects(),
            *_folders(sandbox.read, project),
            outputs,
        ]
        self.temporary = temporary
        # The permits that a person has given for the whole run.
        self.granted: set[str] = set()
        self.rules: dict[PathRule, set[Path]] = {}
        self._top = project if project in self.readable and root.is_relative_to(project) else root
        self._system_secrets = toolchains.system_secrets()
        self._own = [root, temporary, outputs]
        self._home = HomeFolders()
        self._near = from_root(project, root)
        self._reasons: dict[Path, str] = {}
        self._surveyed: set[Path] = set()

        found = survey(self._top, self.repository, holds_secrets)
        self._secrets = found.secrets
        self._harness = [*(root / name for name in HARNESS_FILES), *found.harness]
        self._steering = [*self.repository.steering_files(), *found.steering]
        self.repositories = [*self.repository.folders, *found.repositories]
        # Hiding a tracked file would only break git, which can show it anyway. Its values are still masked.
        self._tracked = self.repository.tracks(sorted(self._secrets))
        remotes = [as_text(it.read_bytes()) for folder in self.repository.folders for it in folder.glob("config")]
        self._values = secrets_among(dict.fromkeys(passwords_in("\n".join(remotes)), "PASSWORD"), self._is_in_source)
        self.masked_too: list[Path] = []
        self._values_read: set[tuple[Path, int]] = set()
        self.secret_values()

    def note_changes(self, names: Sequence[str], *, by_others: bool) -> None:
        """Take in files that have changed since the survey. A key that the agent made itself is no secret."""
        test = holds_secrets if by_others else is_secret
        if secrets := [self.root / name for name in names if test(f"{self.root}/{name}")]:
            self._secrets = self._secrets.union(secrets)
            self.secret_values()
        for rule, paths in list(self.rules.items()):
            self.rules[rule] = paths.union(self.root / name for name in names if rule.matches(f"{self.root}/{name}"))

    def show(self, home: HomeFolders, secrets: Iterable[Path]) -> None:
        self._home = home
        self._system_secrets += secrets

    def opened_by(self, permits: Collection[str]) -> list[Path]:
        """The hidden files and other repositories that a person has let commands read."""
        paths = [Path(permit.removeprefix(READ)) for permit in {*permits, *self.granted} if permit.startswith(READ)]
        for folder in (path for path in paths if path.is_dir() and path not in self._surveyed):
            self._surveyed.add(folder)
            self._system_secrets += [*survey(folder, Repository.at(folder), holds_secrets).secrets]
        return paths

    def protect(self, path: Path, reason: str) -> None:
        self._reasons[Path(os.path.normpath(path))] = reason

    def restrict(self, rule: PathRule) -> set[Path]:
        """Apply a rule, and return the files of it that git tracks."""
        if rule not in self.rules:
            self.rules[rule] = matching(rule.base, rule.glob, rule.matches, self._top, [*self.writable, *self.readable])
        tracked = self.repository.tracks([path for path in self.rules[rule] if path.is_relative_to(self._top)])
        self._tracked |= tracked
        return tracked

    def secret_files(self) -> list[Path]:
        nearby = {
            folder / name for folder in self._near if folder.is_dir() for name in os.listdir(folder) if is_secret(name)
        }
        return sorted({path.resolve() for path in self._secrets | nearby if path.is_file()})

    def secret_values(self) -> Collection[str]:
        """They stay listed when their file changes or goes, since a copy may be about."""
        for path in (*self.secret_files(), *self.masked_too):
            with suppress(OSError):
                if (version := (path, path.stat().st_ctime_ns)) not in self._values_read:
                    values = values_in(path.read_text("utf-8-sig", errors="replace"))
                    self._values.update(secrets_among(values, self._is_in_source))
                    self._values_read.add(version)
        return self._values

    def _is_in_source(self, word: str) -> bool:
        """Whether the project's own files have a word, as they do when a password is the project's name."""
        repository = self.repository
        where = [] if repository.folders else ["--no-index", "--exclude-standard"]
        found = repository.names("grep", *where, "-I", "-l", "-z", "-F", "-e", word)
        return any(not holds_secrets(repository.root / name) for name in found)

    def policy(self, tier: Tier, permits: Collection[str], *, read_only: bool, lends: bool) -> Policy:
        """The boundary for one command. If it `lends`, git may write protected files, which are checked afterwards."""
        rules = [rule for rule in self.rules if not (rule.asks and ASKED_PATHS in permits)]
        ruled = [path for rule in rules for path in self.rules[rule] if os.path.lexists(path)]
        denied = [path for rule in rules if rule.hides for path in self.rules[rule] if os.path.lexists(path)]
        secrets, opened = self.secret_files(), self.opened_by(permits)
        readable = [*self.readable, *self._home.readable, *(path for path in opened if path.is_dir())]
        hidden = [
            *self._system_secrets,
            *(it for it in secrets if it not in self._tracked and it not in opened),
            *denied,
        ]
        hidden = [path for path in (*hidden, state_folder()) if inside(path, [*self.writable, *readable])]

        unreadable = []
        if tier.tracks_writes:
            # To git, a tracked file that a mount hides would seem deleted. So the tracker stops those reads.
            unreadable = [path for path in denied if any(inside(file, [path]) for file in self._tracked)]
            if not tier.hides_in_the_workspace:
                unreadable += [path for path in hidden if inside(path, self.writable)]
            hidden = [path for path in hidden if path not in unreadable]

        # A tracked file that merely holds a token may be a fixture. It can be worked on, with its values masked.
        secrets = [path for path in secrets if path not in self._tracked or is_secret(path)]
        protected = self._with_targets([*self._harness, *self._reasons, *secrets, *ruled, *self._steering_files()])
        fixed = self._with_targets([*hidden, *(set(secrets) - self._tracked), *self._steering_files()])
        lent = {path for path in set(protected) - set(fixed) if lends and inside(path, [self.root])}
        return Policy(
            writable=[*([self.temporary] if read_only else self.writable), *self._home.writable],
            readable=[*self.writable, *readable] if read_only else readable,
            hidden=hidden,
            protected=[] if read_only else [path for path in protected if path not in lent],
            temporary=self.temporary,
            folder=self.root,
            network=False,
            views=self._home.views,
            before_writing=self._home.before_writing,
            lent=list(lent),
            unreadable=unreadable,
            repositories=self.repositories,
            rules=rules,
            permits=permits,
        )

    def named(self, name: str) -> list[Path]:
        """The harness's files or folders of one name, anywhere in the workspace."""
        return [path for path in self._harness if path.name.lower() == name and inside(path, [self.root])]

    def is_denied(self, path: Path) -> bool:
        """Whether the user's own rules keep a file from being read."""
        return any(rule.hides and rule.matches(path) for rule in self.rules)

    def only_for_git(self, names: Sequence[str]) -> list[str]:
        """Those of the files that a command may change only by having git bring them."""
        kept = prefixes(
            self._with_targets([*self._harness, *self._reasons, *filter(is_secret, self._secrets & self._tracked)])
        )
        folded, rules = tuple(map(str.lower, kept)), [rule for rule in self.rules if not rule.asks]
        paths = {name: f"{self.root}/{name}" for name in names}
        return [
            name
            for name, path in paths.items()
            if f"{path}/".lower().startswith(folded) or any(rule.matches(path) for rule in rules)
        ]

    def _steering_files(self) -> list[Path]:
        return self._steering + ([] if self.repository.folders else steering_files_of_nested(self.root / ".git"))

    def _with_targets(self, paths: Sequence[Path]) -> list[Path]:
        """Those of the paths that a command could write, existing or not, and what the links among them lead to."""
        writable = prefixes(self.writable)
        found = dict.fromkeys([*paths, *(Path(os.path.realpath(path)) for path in paths)])
        return [path for path in found if str(path).startswith(writable) and path not in self.writable]

    def locate(self, path: str, *, write: bool, permits: Collection[str] = ()) -> Path:
        try:
            real = Path(os.path.realpath(self.root / os.path.expanduser(path)))
        except ValueError:
            raise ToolError(f"{path!r} is not a valid path.") from None
        allowed = self.writable
        if not write and not inside(real, allowed):
            allowed = [folder.resolve() for folder in (*self.readable, *self._home.tools, *self.opened_by(permits))]
        if not inside(real, allowed) or (real.is_relative_to(state_folder()) and not inside(real, self._own)):
            raise OutOfReach(
                f"{path} is outside the workspace, which is {self.root}. "
                f"Use a path relative to the workspace, such as {likely_path(real, self.root)}",
                real,
            )
        try:
            secret = real.is_file() and (is_secret(real) or real in set(self.secret_files()) - self._tracked)
        except OSError as error:
            raise ToolError(f"{clip(path, 300)} can't be used as a path: {error.strerror}.") from None
        if secret or inside(real, self._system_secrets):
            raise ToolError(f"{path} holds secrets, so the sandbox hides it. Ask the user if it must change.")
        for rule in self.rules:
            if (write or rule.hides) and rule.matches(real) and not (rule.asks and ASKED_PATHS in permits):
                raise ToolError(f"You can't {'write' if write else 'read'} {path}, because {rule.reason}.")
        return real

    def why_protected(self, path: Path) -> str | None:
        """Why a path is read-only, if it is. Paths are compared without letter case, as on macOS."""
        folded = Path(str(path).lower())
        for protected in self._with_targets([*self._harness, *self._reasons, *self._steering_files()]):
            if folded.is_relative_to(str(protected).lower()):
                return self._reasons.get(protected, _PART_OF_HARNESS)
        names = {".git", *(name.lower() for name in HARNESS_FILES)}
        parts = path.relative_to(self.root).parts if path.is_relative_to(self.root) else ()
        in_git = inside(path, self.repository.folders)
        return _PART_OF_HARNESS if in_git or any(part.lower() in names for part in parts) else None


def _folders(names: Sequence[str | Path], project: Path) -> list[Path]:
    folders = [(project / Path(name).expanduser()).resolve() for name in names]
    if missing := [folder for folder in folders if not folder.exists()]:
        raise UsageError(f"The sandbox is set to allow {missing[0]}, which doesn't exist.")
    return folders
