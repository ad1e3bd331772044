"""What a command may do to the files of the user's repositories."""

import os
import re
from pathlib import Path

from sprag.shell.line import Command
from sprag.util.git import Git
from sprag.util.programs import trusted_program
from sprag.workspace.boundary import Access

# What `git init`, `git switch` and the like write. None of it can make git run a program.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|precomposeunicode)=.*"
    r"|core\.(autocrlf|eol|safecrlf|quotepath|sparsecheckout\w*)=.*|index\.sparse=.*|extensions\.worktreeconfig=.*"
    r"|pull\.(rebase|ff)=.*|push\.autosetupremote=.*|merge\.(ff|conflictstyle)=.*|submodule\.([^=]+\.)?active=.*"
    r"|extensions\.(objectformat|refstorage)=.*|user\.(name|email)=.*|lfs\.repositoryformatversion=.*"
    r"|branch\.[^=]+\.(merge|rebase|description)=.*|branch\.[^=]+\.remote=[\w.][\w.-]*|remote\.[^=]+\.fetch=.*"
)
# A new remote is harmless too. Changing one could send the user's pushes elsewhere, and takes approval.
_NEW_REMOTE = re.compile(r"((?:remote|submodule)\.[^=]+\.url)=(?!-)(?!.*::).*")
# Other programs than git write these: an editor or a hook, or whoever clears a stale lock.
_SCRATCH = re.compile(r"\.lock$|MSG$|/lfs/tmp/|/\.git/info/[^/]+$")


def what_it_destroys(access: Access, git: Command | None, created: set[str]) -> str | None:
    """Why an access to a git directory needs approval, if it does. `created` gathers what the command itself made."""
    if git:
        return f"`{git.plain}` can't be undone" if git.is_irreversible else None
    if not os.path.lexists(access.path):
        created.add(access.path)
    is_scratch = _SCRATCH.search(access.path) and (access.kind != "remove" or access.path.endswith(".lock"))
    if access.kind not in ("write", "remove", "move", "replace") or access.path in created or is_scratch:
        return None
    return "it changes or deletes git's own files"


def replace_config(access: Access, *, approved: bool) -> bool:
    """Write git's new settings for it, if only harmless ones change. In place, so that a mount on them holds."""
    config, draft = Path(access.path), Path(access.source)
    is_settings = config.name in ("config", "config.worktree") and access.source == f"{config}.lock"
    if not is_settings or config.is_symlink() or draft.is_symlink():
        return False
    new = draft.read_bytes()
    before, after = _settings(config.read_bytes() if config.exists() else b"", config), _settings(new, config)
    keys = {setting.partition("=")[0] for setting in before}
    added = {it for it in set(after) - set(before) if (remote := _NEW_REMOTE.fullmatch(it)) and remote[1] not in keys}
    added |= set(filter(_NEW_REMOTE.fullmatch, before + after)) if approved else set()
    top, is_a_submodule, name = str(config.parent).partition("/.git/modules/")
    added |= {f"core.worktree={os.path.relpath(f'{top}/{name}', config.parent)}"} if is_a_submodule else set()
    old, kept = ([it for it in side if not _HARMLESS.fullmatch(it) and it not in added] for side in (before, after))
    if old != kept:
        return False
    with open(os.open(config, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
        file.write(new)
        file.truncate()
    draft.unlink()
    return True


def _settings(text: bytes, config: Path) -> list[str]:
    git = Git(Path("/"), trusted_program("git", config.parent.parent), isolated=True)
    listed = git.run("config", "--file", "-", "--list", "-z", stdin=text)
    return [os.fsdecode(setting).replace("\n", "=", 1) for setting in listed.split(b"\0") if setting]
