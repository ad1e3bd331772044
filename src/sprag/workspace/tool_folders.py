"""Finding what the user's development tools keep in the home folder and the environment, and the secrets in that.

Tools name their folders and variables after themselves: `~/.NAME`, `~/.NAMErc`, `~/.cache/NAME`, `NAME_HOME`. So a
tool's name is all that Sprag needs. A version manager is known by its shape on the PATH, even if it isn't listed here.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

from sprag.util.paths import inside, state_folder
from sprag.util.programs import search_path
from sprag.util.text import is_secret_variable, mask_lookalikes
from sprag.workspace.boundary import holds_secrets
from sprag.workspace.toolchains import system_folders

_PACKAGE_MANAGERS = (
    "cargo sccache ccache m2 gradle ivy2 coursier go go-build npm pnpm yarn corepack bun deno node node-gyp "
    "pip pipx uv poetry pypoetry pdm hatch pre-commit prek gem composer nuget mix hex ms-playwright puppeteer"
)
_VERSION_MANAGERS = "mise asdf nvm fnm volta pyenv rbenv rustup sdkman"
_OF_A_VERSION_MANAGER = {"shims", "versions", "installs", "toolchains", "candidates"}
_XDG = {"CONFIG": ".config", "CACHE": ".cache", "DATA": ".local/share", "STATE": ".local/state"}
_PLACES = ".{} .{}rc .{}rc.yml .{}.toml Library/Caches/{} Library/Application?Support/{}"
_UNCONVENTIONAL = ("go/pkg", ".tool-versions", ".python-version", ".node-version", ".ruby-version", ".bunfig.toml")
_VARIABLES = (
    r"(JAVA|JDK|MAVEN|CONDA|PLAYWRIGHT|RUST|CGO|LC|PKG_CONFIG|SSL_CERT)_\w+|GO[A-Z\d]+"
    r"|LANG|LANGUAGE|TZ|USER|LOGNAME|VIRTUAL_ENV|DEVELOPER_DIR|LD_LIBRARY_PATH|CC|CXX|(C|CXX|CPP|LD|RUST)FLAGS"
    r"|(REQUESTS|CURL)_CA_BUNDLE|GIT_SSL_CAINFO|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)"
)
_NAMES_A_FOLDER = re.compile(r"(?i)(HOME|ROOT|DIR|CACHE|BROWSERS_PATH|FOLDER)$")

_PRIVATE_NAME = re.compile(
    r"(?i)(^|[._-])(credentials?|auth|tokens?|secrets?|security|keys?|age|env|history|logs?|daemon|netrc)($|[._-])"
)
_A_BACKUP = re.compile(r"(?i)(~|\.(bak|backup|old|orig|save|swp)[\w.-]*)$")
_SETTINGS_FILE = re.compile(
    r"(?i)\.(toml|ini|conf|config|cfg|xml|json|ya?ml|properties|gradle|kts)\b|rc$|^(config|env|settings)$"
)
# A name that holds one of these words, in any spelling, is taken for a credential's.
_NAME = (
    r"(?<![\w.-])[\w.-]{0,99}?(?:token|(?<!by)pass|pwd|secret|auth(?!or(?!iz))|key(?!ring|word)|credential|login|[._]pat\b)"
    r"[\w.-]{0,99}"
)
_NO_SECRET = r"""["']?(?:true|false|latest|\d{1,2}|\d+(?:\.\d+)+|\$\{[\w.]+\})["']?[ \t,]*\r?$"""
_CREDENTIAL = re.compile(
    rf"""(?im)({_NAME}["']?(?:[ \t]*(?:=|:(?![\d/]))[ \t]*+|[ \t(]++(?=["'])|,[ \t]*<<))(?!{_NO_SECRET}|[\[{{])"""
    r"""(?:(["'])(?:\\.|.)*?\2|[^\r\n]*)"""
)
_IN_XML = re.compile(rf"(?is)(<({_NAME}|value)>)(?!\$\{{).*?(?=</\2>)")
_IN_AN_ATTRIBUTE = re.compile(rf'(?i)((?:"{_NAME}"\s+value|(?<=\s)(?!key=){_NAME})=")[^"]*')
_USER_IN_A_URL = re.compile(r"(?<=://)(?!git@)[^/\s\"']+@")
_LARGEST_SETTINGS, _SMALL_FOLDER = 1_000_000, 20


@dataclass(frozen=True)
class ToolPath:
    """A tool's file or folder. Commands look for it at `place` in their home folder, or where a `variable` says."""

    real: Path
    place: str = ""
    variable: str = ""
    holds_packages: bool = False


def tool_paths(project: Path, workspace: Path) -> list[ToolPath]:
    home, found = Path.home(), list[ToolPath]()
    bases = {place: Path(os.environ.get(f"XDG_{kind}_HOME") or home / place) for kind, place in _XDG.items()}
    for name in _tool_names(project):
        packages = name in _PACKAGE_MANAGERS.split()
        places = [place.format(name).replace("?", " ") for place in _PLACES.split()]
        found += [ToolPath(home / place, place, holds_packages=packages) for place in places]
        found += [
            ToolPath(base / name, f"{place}/{name}", holds_packages=packages and place != ".config")
            for place, base in bases.items()
        ]
    found += [ToolPath(home / place, place, holds_packages="/" in place) for place in _UNCONVENTIONAL]
    for name in _cached_programs(project, bases[".cache"]):
        found.append(ToolPath(bases[".cache"] / name, f".cache/{name}", holds_packages=True))
    found += _named_by_variables(project)

    not_a_tools = [home.resolve(), project, workspace, Path.cwd(), state_folder(), *map(Path.resolve, bases.values())]
    existing = [replace(it, real=it.real.resolve()) for it in dict.fromkeys(found) if os.path.exists(it.real)]
    return [
        path
        for path in existing
        if not inside(path.real, [project, workspace]) and not any(inside(it, [path.real]) for it in not_a_tools)
    ]


def _tool_names(project: Path) -> list[str]:
    names, home = [*_PACKAGE_MANAGERS.split(), *_VERSION_MANAGERS.split()], Path.home()
    for folder in search_path(project):
        parts = folder.relative_to(home).parts if inside(folder, [home]) and not inside(folder, [project]) else ()
        names += [name.lstrip(".") for name, below in pairwise(parts) if below in _OF_A_VERSION_MANAGER][:1]
    return [name for name in dict.fromkeys(names) if name not in ("local", "share", "config", "cache")]


def _cached_programs(project: Path, cache: Path) -> list[str]:
    """The programs that the user has installed and that have a cache. The system's, such as a browser, don't count."""
    own = [folder for folder in search_path(project) if not inside(folder, [project, *system_folders()])]
    names = os.listdir(cache) if cache.is_dir() else []
    return [name for name in names if any(os.path.isfile(folder / name) for folder in own)]


def _named_by_variables(project: Path) -> Iterator[ToolPath]:
    system = system_folders()
    for name, value in tool_variables(project).items():
        path, packages = Path(value), name.split("_")[0].lower() in _PACKAGE_MANAGERS.split() or name.endswith("CACHE")
        if not path.is_absolute():
            continue
        if name == "GOPATH":
            yield ToolPath(path / "pkg", variable=name, holds_packages=True)
        elif os.path.isfile(path) and not (inside(path, system) or os.access(path, os.X_OK)):
            yield ToolPath(path, variable=name)
        elif _NAMES_A_FOLDER.search(name) and (packages or not inside(path, system)):
            yield ToolPath(path, variable=name, holds_packages=packages)


def tool_variables(project: Path) -> dict[str, str]:
    """The variables of the user's tools, less the credentials in them."""
    prefixes = "|".join(re.escape(name.replace("-", "_")) for name in _tool_names(project))
    wanted = re.compile(rf"(?i:{prefixes})_\w+|{_VARIABLES}")
    return {
        name: without_credentials(value)
        for name, value in os.environ.items()
        if wanted.fullmatch(name) and not is_secret_variable(name, value) and "proxy" not in name.lower().split("_")
    }


def without_credentials(text: str) -> str:
    """Settings with their passwords and tokens blank, so that the rest, such as a mirror's address, still works."""
    text = _USER_IN_A_URL.sub("", text)
    if text.lstrip("\ufeff \r\n").startswith("<"):
        return mask_lookalikes(_IN_AN_ATTRIBUTE.sub(r"\1", _IN_XML.sub(r"\1", text)))
    return mask_lookalikes(_CREDENTIAL.sub(lambda found: found[1] + (found[2] or "") * 2, text))


def withheld_in(folder: Path, depth: int = 2) -> Iterator[tuple[Path, str | None]]:
    """Each path near a tool folder's top that holds secrets, with the text to show instead, or None for a folder.

    Tools keep their settings there. What lies deeper is packages.
    """
    try:
        entries = list(islice(os.scandir(folder), 200 if depth == 2 else _SMALL_FOLDER + 1))
    except OSError:
        return
    if depth < 2 and len(entries) > _SMALL_FOLDER:
        return
    for entry in entries:
        path = Path(entry.path)
        if entry.is_dir():
            if _PRIVATE_NAME.fullmatch(entry.name) and (depth == 2 or "log" not in entry.name):
                yield path, None
            elif depth > 1 and not entry.is_symlink():
                yield from withheld_in(path, depth - 1)
        elif entry.is_file() and (text := _in_place_of(path)) is not None:
            yield path, text


def _in_place_of(path: Path) -> str | None:
    if _A_BACKUP.search(path.name):
        return ""
    if _SETTINGS_FILE.search(path.name) and not (_PRIVATE_NAME.search(path.stem) and path.name != "env"):
        text = settings_in(path)
        # A link into a folder of dotfiles would lead nowhere in the sandbox.
        return None if (shown := without_credentials(text)) == text and not path.is_symlink() else shown
    if (_PRIVATE_NAME.search(path.name) and not os.access(path, os.X_OK)) or holds_secrets(path):
        return "{}" if path.suffix == ".json" else ""
    return None


def settings_in(path: Path) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        return file.read(_LARGEST_SETTINGS)
    return ""
