"""What a tier is: a way to wrap a command."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sprag.workspace.boundary import Policy


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    descriptors: Sequence[int] = ()


class Tier:
    """This base confines nothing. It is what `--without sandbox` gives."""

    name = "off"
    has_loopback = True

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        yield Launch(argv)

    def cannot_protect(self, policy: Policy) -> list[Path]:
        """The protected paths that must be checked after the command, and put back."""
        return list(policy.protected)
