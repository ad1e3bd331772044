"""The sandbox tiers, and the choice of the strongest one that really works here."""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from sprag.errors import UsageError
from sprag.util.programs import trusted_program
from sprag.workspace import toolchains
from sprag.workspace.boundary import Policy, Tier, TierName
from sprag.workspace.sandbox.linux import Bubblewrap, Landlock
from sprag.workspace.sandbox.seatbelt import Seatbelt

__all__ = ["Tier", "choose_tier", "trial"]

_REMEDY = "Install bubblewrap, or use Linux 6.2 or later. To run commands unconfined, pass `--without sandbox`."


def choose_tier(wanted: TierName, workspace: Path) -> Tier:
    if wanted == "off":
        return Tier()
    automatic = ["sandbox-exec"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
    problems = []
    for name in automatic if wanted == "auto" else [wanted]:
        outcome = trial(name, trusted_program("bwrap", workspace))
        if isinstance(outcome, Tier):
            return outcome
        problems.append(f"{name}: {outcome}")
    raise UsageError(f"No sandbox works here ({'; '.join(problems)}). {_REMEDY}")


@cache
def trial(name: str, bwrap: str | None) -> Tier | str:
    """The tier if it can run `true`, else what went wrong."""
    if name == "bubblewrap" and bwrap is None:
        return "not installed"
    tier = {"bubblewrap": Bubblewrap(bwrap or ""), "landlock": Landlock(), "sandbox-exec": Seatbelt()}[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        readable = [*toolchains.system_folders(), *toolchains.toolchain_folders(folder, folder)]
        policy = Policy([folder], readable, [], [], folder, folder, network=False)
        try:
            with tier.wrap(["/bin/sh", "-c", "true"], policy) as launch:
                subprocess.run(launch.argv, pass_fds=launch.descriptors, capture_output=True, timeout=30, check=True)
        except subprocess.CalledProcessError as error:
            return str(error.stderr.decode(errors="replace").strip()[-300:])
        except (OSError, ImportError, subprocess.TimeoutExpired) as error:
            return str(error)[-300:]
    return tier
