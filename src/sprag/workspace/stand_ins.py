"""What a command finds in place of a hidden `.env`, so that Sprag learns when a program tries to load it."""

import ctypes
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sprag.util.paths import private_folder
from sprag.util.text import short_hash

TEXT = "# The sandbox hides this file.\n"
_IN_ACCESS, _EVENT = 1, struct.Struct("iIII")


def is_dotenv(path: Path) -> bool:
    return path.name.lower().startswith(".env") or path.suffix.lower() == ".env"


class StandIns:
    def __init__(self, folder: Path) -> None:
        self._folder, self._libc = folder, ctypes.CDLL(None)
        self._inotify: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched: dict[int, Path] = {}

    def of(self, secrets: Sequence[Path]) -> dict[Path, Path]:
        """The stand-in for each of these files that has one."""
        found = {path: self._folder / short_hash(path) for path in secrets if is_dotenv(path)}
        for path, stand_in in found.items():
            if not stand_in.exists():
                private_folder(self._folder)
                stand_in.write_text(TEXT)
                self._watched[self._libc.inotify_add_watch(self._inotify, os.fsencode(stand_in), _IN_ACCESS)] = path
        return found

    def newly_read(self) -> set[Path]:
        with suppress(OSError):
            events = _EVENT.iter_unpack(os.read(self._inotify, _EVENT.size * 4096))
            return {self._watched[watch] for watch, *_ in events if watch in self._watched}
        return set()

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._inotify)
