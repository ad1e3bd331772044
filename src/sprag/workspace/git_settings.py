"""git in the sandbox: the user's own settings less their credentials, and their signature without their key."""

import json
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from sprag.util.git import Repository
from sprag.util.paths import inside, private_folder
from sprag.util.programs import PYTHON, trusted_program
from sprag.util.text import as_text
from sprag.workspace.tool_folders import without_credentials

Settings = Sequence[tuple[str, str, str]]
_WITHHELD = re.compile(
    r"(credential|include|includeif|sendemail|imap|maintenance|github|gitlab|hub)\..*|.*(token|password|pass|secret)"
    r"|http\.(.*\.)?(extraheader|cookiefile|sslkey|sslcert|proxy)"
    r"|core\.(fsmonitor|askpass|excludesfile|attributesfile)|init\.templatedir"
)
_FILES = ("core.hookspath", "commit.template", "gpg.ssh.allowedsignersfile", "blame.ignorerevsfile", "http.sslcainfo")
_DEFAULTS = {"user.name": "Sprag", "user.email": "sprag@localhost", "init.defaultbranch": "main"}

# git starts this in place of gpg, whatever the kind of key. It passes the object to Sprag, and prints the signature.
_SIGNER = """import fcntl, json, os, sys
folder, id = os.path.dirname(sys.argv[0]), os.urandom(8).hex()
if "-bsau" not in sys.argv:
    os.execvp("gpg", ["gpg", *sys.argv[1:]])
with open(folder + "/requests", "w") as requests, open(folder + "/answers") as answers:
    fcntl.flock(requests, fcntl.LOCK_EX)
    print("\\n" + json.dumps([id, sys.stdin.buffer.read().hex()]), file=requests, flush=True)
    _, signature, problem = json.loads(next(line for line in answers if id in line))
print(signature, end="")
print(problem or "\\n[GNUPG:] SIG_CREATED ", file=sys.stderr)
sys.exit(bool(problem))
"""
_AN_OBJECT = re.compile(rb"(tree|object) [0-9a-f]{40,64}\n")
_LARGEST_OBJECT = 10_000_000
NOT_SIGNED = "Sprag signs commits outside the sandbox, and that failed: {problem} Try again with outside=true."


def write_git_settings(home: Path, everything: Settings, ignored: Sequence[str]) -> list[Path]:
    """Write git's files in a home folder. Return the user's own that the settings name, such as their global hooks."""
    folder = private_folder(home / ".config/git")
    theirs = [(key, value) for scope, key, value in everything if scope in ("system", "global")]
    with (folder / "config").open("w", encoding="utf-8", errors="surrogateescape") as file:
        for key, value in [*(it for it in _DEFAULTS.items() if it[0] not in dict(theirs)), *theirs]:
            if _WITHHELD.fullmatch(key) or without_credentials(key + " " + value) != key + " " + value:
                continue
            section, *subsection, name = key.split(".")
            heading = f"{section} {_quoted('.'.join(subsection))}" if subsection else section
            file.write(f"[{heading}]\n{name} = {_quoted(os.path.expanduser(value) if key in _FILES else value)}\n")
    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "git"
    for name, key, more in (("ignore", "core.excludesfile", ignored), ("attributes", "core.attributesfile", [])):
        path = os.path.expanduser(dict(theirs).get(key, default / name))
        own = Path(path).read_bytes() if os.path.isfile(path) else b""
        (folder / name).write_bytes(own + os.fsencode("\n".join(["", *more, ""])))
    named = [Path(os.path.expanduser(value)) for _, key, value in everything if key in _FILES]
    return [path for path in named if path.is_absolute() and path.exists() and not inside(Path.home(), [path])]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


@contextmanager
def signing(repository: Repository, everything: Settings, folder: Path) -> Iterator[dict[str, str]]:
    """If the user signs, sign the commits and tags that git sends to this folder. It gives the variables for that."""
    settings = {key: value for _, key, value in everything}
    signs = any(settings.get(f"{it}.gpgsign", "").lower() in ("true", "yes", "on", "1") for it in ("commit", "tag"))
    if not (signs or "user.signingkey" in settings):
        yield {}
        return
    program = private_folder(folder) / "sign"
    program.write_text(f"#!{PYTHON} -IS\n{_SIGNER}")
    program.chmod(0o700)
    for name in ("requests", "answers"):
        os.mkfifo(folder / name)
    # While this end is open, the reading thread sees no end of file between two requests.
    with open(os.open(folder / "requests", os.O_RDWR), "wb"):
        pipes = [open(folder / "requests", "rb"), open(os.open(folder / "answers", os.O_RDWR), "w")]  # noqa: SIM115
        threading.Thread(target=_serve, args=[repository, settings, *pipes], daemon=True).start()
        yield {"GIT_CONFIG_PARAMETERS": f"'gpg.format=openpgp' 'gpg.program={program}'"}


def _serve(repository: Repository, settings: Mapping[str, str], requests: IO[bytes], answers: IO[str]) -> None:
    with requests, answers:
        while line := requests.readline(_LARGEST_OBJECT):
            with suppress(ValueError, TypeError):
                id, content = json.loads(line)
                try:
                    answer = [id, _signature(repository, settings, bytes.fromhex(content)), ""]
                except (OSError, subprocess.SubprocessError) as error:
                    problem = as_text(getattr(error, "stderr", None) or b"").strip()[-300:] or str(error)
                    answer = [id, "", NOT_SIGNED.format(problem=problem)]
                print(json.dumps(answer), file=answers, flush=True)


def _signature(repository: Repository, settings: Mapping[str, str], content: bytes) -> str:
    """Sign as git would, and nothing but a commit or a tag."""
    if not _AN_OBJECT.match(content):
        raise OSError("only commits and tags are signed.")
    kind, key = settings.get("gpg.format", "openpgp"), settings.get("user.signingkey", "")
    usual = {"ssh": "ssh-keygen", "x509": "gpgsm"}.get(kind) or settings.get("gpg.program", "gpg")
    name = os.path.expanduser(settings.get(f"gpg.{kind}.program", usual))
    program = trusted_program(name, repository.root)
    if program is None or inside(Path(program).resolve(), [repository.root]):
        raise OSError(f"{name} was not found outside the project.")
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "object")).write_bytes(content)
        if kind != "ssh":
            options = ["--status-fd=2", "-bsau", key or settings.get("user.email", "")]
        elif key.startswith(("key::", "ssh-")):
            (public := Path(folder, "key")).write_text(key.removeprefix("key::"))
            options = ["-Y", "sign", "-n", "git", "-f", str(public), str(source)]
        else:
            options = ["-Y", "sign", "-n", "git", "-f", os.path.expanduser(key), str(source)]
        done = subprocess.run(
            [program, *options], input=content, capture_output=True, check=True, timeout=60, start_new_session=True
        )
        return as_text(Path(folder, "object.sig").read_bytes() if kind == "ssh" else done.stdout)
