"""The sandbox tiers, and the choice of the strongest one that really works here."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from sprag.errors import UsageError
from sprag.util.programs import trusted_program
from sprag.workspace import toolchains
from sprag.workspace.boundary import Policy, Tier, TierName
from sprag.workspace.sandbox.linux import Bubblewrap, Landlock
from sprag.workspace.sandbox.seatbelt import Seatbelt
from sprag.workspace.tracker import Tracker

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
    """The tier if it can run a command, else what went wrong. It tracks writes if the kernel can report them."""
    if name == "bubblewrap" and bwrap is None:
        return "not installed"
    tier = {"bubblewrap": Bubblewrap(bwrap or ""), "landlock": Landlock(), "sandbox-exec": Seatbelt()}[name]
    try:
        with suppress(subprocess.CalledProcessError):
            tier.tracks_writes = sys.platform == "linux" and _run_once(tier, tracked=True)
        if not tier.tracks_writes:
            _run_once(tier, tracked=False)
    except subprocess.CalledProcessError as error:
        return str(error.stderr.decode(errors="replace").strip()[-300:])
    except (OSError, ImportError, subprocess.TimeoutExpired) as error:
        return str(error)[-300:]
    return tier


def _run_once(tier: Tier, *, tracked: bool) -> bool:
    """Write a file in the sandbox, and return whether that was seen."""
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as held:
        folder = Path(temporary).resolve()
        readable = [*toolchains.system_folders(), *toolchains.toolchain_folders(folder, folder)]
        policy = Policy([folder], readable, [], [], folder, folder, network=False)
        tracker = Tracker(replace(policy, protected=[folder / "refused"]), tier)
        if tracked:
            policy = replace(policy, tracker=held.enter_context(tracker.listening()))
        launch = held.enter_context(tier.wrap(["/bin/sh", "-c", "echo > refused; true"], policy))
        subprocess.run(
            launch.argv, pass_fds=launch.descriptors, cwd=folder, capture_output=True, timeout=30, check=True
        )
        return bool(tracker.refused)
