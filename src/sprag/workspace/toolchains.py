"""The folders that a sandboxed command may read so that programs start: the system's, and those behind the PATH."""

import os
from collections.abc import Iterator
from pathlib import Path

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
    found = [home / ".local/share/uv/python", Path(os.environ.get("RUSTUP_HOME") or home / ".rustup")]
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
