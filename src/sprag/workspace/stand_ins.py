"""What a command finds in place of a hidden `.env`, so that Sprag learns when a program tries to load it."""

from collections.abc import Sequence
from pathlib import Path

from sprag.util.paths import private_folder
from sprag.util.text import short_hash
from sprag.workspace.tree import READ, Inotify

TEXT = "# The sandbox hides this file.\n"


def is_dotenv(path: Path) -> bool:
    return path.name.lower().startswith(".env") or path.suffix.lower() == ".env"


class StandIns:
    def __init__(self, folder: Path) -> None:
        self._folder, self._inotify = folder, Inotify()

    def of(self, secrets: Sequence[Path]) -> dict[Path, Path]:
        """The stand-in for each of these files that has one."""
        found = {path: self._folder / short_hash(path) for path in secrets if is_dotenv(path)}
        for path, stand_in in found.items():
            if not stand_in.exists():
                private_folder(self._folder)
                stand_in.write_text(TEXT)
                self._inotify.watch(stand_in, str(path), READ)
        return found

    def newly_read(self) -> set[Path]:
        return set(map(Path, self._inotify.news() or ()))

    def close(self) -> None:
        self._inotify.close()
