"""The sandbox tiers, and the choice of the strongest one that really works here."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from sprag.errors import UsageError
from sprag.util.programs import trusted_program
from sprag.workspace import toolchains
from sprag.workspace.boundary import Policy, Tier, TierName
from sprag.workspace.sandbox.landlock import Landlock
from sprag.workspace.sandbox.linux import Bubblewrap, Namespaces
from sprag.workspace.sandbox.seatbelt import Seatbelt
from sprag.workspace.tracker import Tracker

__all__ = ["Tier", "choose_tier", "obstacle_to_bubblewrap", "trial"]

_UNCONFINED = "To run commands unconfined, pass `--without sandbox`."
_APPARMOR = """AppArmor keeps bubblewrap from making user namespaces, as on Ubuntu 24.04. To allow that, run:
  echo 'abi <abi/4.0>, profile bwrap {bwrap} flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/bwrap
  sudo apparmor_parser -r /etc/apparmor.d/bwrap"""
_CONTAINER = (
    "This is a container, and its runtime keeps bubblewrap from making namespaces. Start it with `--security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
)
_SWITCHED_OFF = {"kernel/unprivileged_userns_clone": "1", "user/max_user_namespaces": "15000"}


def choose_tier(wanted: TierName, workspace: Path) -> Tier:
    if wanted == "off":
        return Tier()
    automatic = ["sandbox-exec"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
    problems, bwrap = [], trusted_program("bwrap", workspace)
    for name in automatic if wanted == "auto" else [wanted]:
        outcome = trial(name, bwrap)
        if isinstance(outcome, Tier):
            return outcome
        problems.append(f"{name}: {outcome}")
    remedy = obstacle_to_bubblewrap(bwrap) if sys.platform == "linux" else ""
    raise UsageError("\n".join(filter(None, [f"No sandbox works here ({'; '.join(problems)}).", remedy, _UNCONFINED])))


def obstacle_to_bubblewrap(bwrap: str | None, root: Path = Path("/")) -> str:
    """What keeps bubblewrap from working on the machine at `root`, with each remedy."""

    def setting(name: str) -> str:
        return path.read_text().strip() if (path := root / "proc/sys" / name).is_file() else ""

    obstacles = [] if bwrap else ["Install bubblewrap, as with `sudo apt install bubblewrap`."]
    if any((root / name).exists() for name in (".dockerenv", "run/.containerenv")):
        obstacles.append(_CONTAINER)
    elif setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
        obstacles.append(_APPARMOR.format(bwrap=bwrap or "/usr/bin/bwrap"))
    for name, value in _SWITCHED_OFF.items():
        if setting(name) == "0":
            obstacles.append(f"User namespaces are off. Run `sudo sysctl {name.replace('/', '.')}={value}`.")
    return "\n".join(obstacles)


@cache
def trial(name: str, bwrap: str | None) -> Tier | str:
    """The tier if it can run a command, else what went wrong. It gets each ability that the machine allows."""
    if name == "bubblewrap" and bwrap is None:
        return "not installed"
    tier = {"bubblewrap": Bubblewrap(bwrap or ""), "landlock": Landlock(), "sandbox-exec": Seatbelt()}[name]
    problem = ""
    for shared, tracked in product([True, False], repeat=2):
        if (shared and name != "bubblewrap") or (tracked and sys.platform != "linux"):
            continue
        try:
            if _run_once(tier, shared=shared, tracked=tracked) == tracked:
                tier.has_namespaces, tier.tracks_writes = shared, tracked
                return tier
        except subprocess.CalledProcessError as error:
            problem = error.stderr.decode(errors="replace").strip()
        except (OSError, ImportError, subprocess.TimeoutExpired) as error:
            problem = str(error)
    return problem[-300:]


def _run_once(tier: Tier, *, shared: bool, tracked: bool) -> bool:
    """Write a file in the sandbox, and return whether that was seen."""
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as held:
        folder = Path(temporary).resolve()
        readable = [*toolchains.system_folders(), *toolchains.toolchain_folders(folder, folder)]
        policy = Policy([folder], readable, [], [], folder, folder, network=False)
        tracker = Tracker(replace(policy, protected=[folder / "refused"]), tier)
        if tracked:
            policy = replace(policy, tracker=held.enter_context(tracker.listening()))
        if shared and isinstance(tier, Bubblewrap):
            policy = replace(policy, namespaces=held.enter_context(closing(Namespaces(tier))).to_enter(network=False))
        launch = held.enter_context(tier.wrap(["/bin/sh", "-c", "echo > refused; true"], policy))
        argv = launch.supervised() if shared else launch.argv
        descriptors = [*launch.descriptors, *launch.namespaces]
        subprocess.run(argv, pass_fds=descriptors, cwd=folder, capture_output=True, timeout=30, check=True)
        return bool(tracker.refused)
