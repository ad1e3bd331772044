"""The environment of a sandboxed command: an allow-list, with a home folder and caches of its own."""

import os
from collections.abc import Sequence
from pathlib import Path

from sprag.util.git import Repository
from sprag.util.programs import search_path
from sprag.workspace.boundary import SECRET_GLOBS

_PASSED = (
    "LANG LANGUAGE LC_ALL LC_CTYPE TZ USER LOGNAME VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION JAVA_HOME GOROOT "
    "RUSTUP_TOOLCHAIN NVM_DIR SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS "
    "PIP_CERT GIT_SSL_CAINFO GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL DEVELOPER_DIR "
    "LD_LIBRARY_PATH"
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


def write_git_settings(home: Path, repository: Repository) -> None:
    """Give git the user's name and ignore rules, but none of their credentials. Secret files are never staged."""
    folder = home / ".config" / "git"
    folder.mkdir(parents=True)
    (folder / "ignore").write_bytes(repository.global_ignores() + "\n".join(["", *SECRET_GLOBS, ""]).encode())
    for key, default in (("user.name", "Sprag"), ("user.email", "sprag@localhost"), ("init.defaultBranch", "main")):
        repository.ask("config", "--file", str(folder / "config"), key, repository.ask("config", key) or default)
