"""What a sandboxed command is given so that the user's own tools work: folders to read, and an environment."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sprag.util.git import Repository
from sprag.util.paths import inside
from sprag.util.programs import PYTHON, search_path

_SYSTEM = (
    "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /sys /nix /snap /var/lib/dpkg /var/cache/fontconfig "
    "/home/linuxbrew/.linuxbrew /System/Library /System/Cryptexes /Library /Applications /private/etc /private/var/db "
    "/private/var/select"
)
_SYSTEM_SECRETS = (
    "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssh /etc/ssl/private /etc/pki/tls/private /etc/sudoers "
    "/etc/sudoers.d /etc/environment /etc/krb5.keytab /etc/kubernetes /etc/letsencrypt /etc/wireguard "
    "/etc/apt/auth.conf /etc/apt/auth.conf.d /etc/NetworkManager/system-connections /Library/Keychains"
)
# What lies beside a `bin` folder may be credentials (~/.cargo, ~/.docker), so only these parts of it are shown.
_BESIDE_BIN = (
    "bin lib lib64 libexec include pyvenv.cfg versions version installs plugins pyenv.d rbenv.d envs ssl conda-meta "
    "pkg src go.env VERSION conf jmods release"
)
_IN_HOME = ".local/share/uv/python .tool-versions"


def system_folders() -> list[Path]:
    # The resolver's settings are often a link into /run.
    return [path for path in map(Path, [*_SYSTEM.split(), os.path.realpath("/etc/resolv.conf")]) if path.exists()]


def system_secrets() -> list[Path]:
    return [path for path in map(Path, _SYSTEM_SECRETS.split()) if os.path.exists(path)]


def toolchain_folders(project: Path, workspace: Path) -> list[Path]:
    home, system = Path.home().resolve(), system_folders()
    venvs = [folder / name / "bin" for folder in (workspace, project) for name in (".venv", "venv")]
    on_path = [folder for folder in search_path(project) if not inside(folder, [workspace])]
    bins = {PYTHON.parent, *on_path}
    for folder in [*search_path(project), *venvs]:
        if not inside(folder, system):
            bins.update(_linked_bins(folder))
    found = [home / name for name in _IN_HOME.split()] + [Path(os.environ.get("RUSTUP_HOME") or home / ".rustup")]
    for folder in sorted(bins):
        found.append(folder)
        if folder.name in ("bin", "shims") and not home.is_relative_to(folder.parent):
            found += [folder.parent / name for name in _BESIDE_BIN.split()]
            if (folder.parent / "include").is_dir() and folder.parent.name != ".local":
                found.append(folder.parent / "share")
    wanted = [path for path in dict.fromkeys(found) if os.path.exists(path) and not inside(path, [workspace, *system])]
    return [path for path in wanted if not home.is_relative_to(path.resolve())]


def _linked_bins(folder: Path) -> Iterator[Path]:
    """The `bin` folders that links in this one lead to, as with a virtualenv's python or pipx's commands."""
    try:
        links = [Path(entry.path) for entry in os.scandir(folder) if entry.is_symlink()]
    except OSError:
        return
    for link in links:
        for target in (Path(os.path.normpath(folder / link.readlink())), Path(os.path.realpath(link))):
            if target.parent.name == "bin" and os.access(target, os.X_OK):
                yield target.parent


_PASSED = (
    "LANG LANGUAGE LC_ALL LC_CTYPE TZ USER LOGNAME VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION JAVA_HOME GOROOT "
    "RUSTUP_TOOLCHAIN NVM_DIR SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS "
    "PIP_CERT GIT_SSL_CAINFO GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL DEVELOPER_DIR "
    "LD_LIBRARY_PATH"
)
_GIT_SETTINGS = re.compile(
    r"user\.(name|email)|init\.defaultbranch|(filter|merge|pull|rebase|checkout|stash|rerere|apply|i18n)\..*"
    r"|core\.(autocrlf|eol|safecrlf|whitespace|checkroundtripencoding)|lfs\.(storage|fetch\w+)"
)
_FIXED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_TEMPLATE_DIR": "",
    # Bytecode is litter, and goes stale unnoticed when a file is edited twice within a second.
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
}
_CACHES = {
    "XDG_CACHE_HOME": "",
    "npm_config_cache": "npm",
    "CARGO_HOME": "cargo",
    "GOPATH": "go",
    "RUFF_CACHE_DIR": "ruff",
}


def environment(project: Path, home: Path, temporary: Path, caches: Path, passed: Sequence[str]) -> dict[str, str]:
    real_home = Path.home()
    return {
        **_FIXED,
        **{name: str(caches / folder) for name, folder in _CACHES.items()},
        "PATH": os.pathsep.join(map(str, search_path(project))),
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(real_home / ".rustup")),
        "PYTHONUSERBASE": str(real_home / ".local"),
        **{name: os.environ[name] for name in (*_PASSED.split(), *passed) if name in os.environ},
    }


def write_git_settings(home: Path, repository: Repository, ignored: Sequence[str]) -> None:
    """Give git the user's name, filters, line endings, ignore rules and ways to merge, but no credential."""
    folder = home / ".config" / "git"
    folder.mkdir(parents=True)
    theirs = [(key, value) for scope, key, value in repository.settings() if scope in ("system", "global")]
    defaults = [("user.name", "Sprag"), ("user.email", "sprag@localhost"), ("init.defaultBranch", "main")]
    defaults = [(key, value) for key, value in defaults if key.lower() not in dict(theirs)]
    with (folder / "config").open("w", encoding="utf-8", errors="surrogateescape") as file:
        for key, value in [*defaults, *(setting for setting in theirs if _GIT_SETTINGS.fullmatch(setting[0]))]:
            section, *subsection, name = key.split(".")
            heading = f"{section} {_quoted('.'.join(subsection))}" if subsection else section
            file.write(f"[{heading}]\n{name} = {_quoted(value)}\n")

    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "git"
    for name, key, more in (("ignore", "core.excludesfile", ignored), ("attributes", "core.attributesfile", [])):
        path = os.path.expanduser(dict(theirs).get(key, default / name))
        own = Path(path).read_bytes() if os.path.isfile(path) else b""
        (folder / name).write_bytes(own + os.fsencode("\n".join(["", *more, ""])))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
