"""From counts of trials to a verdict. A false `obsolete` is the worst result, so every doubt counts against it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from sprag.ratchet.statistics import p_lower, upper_bound
from sprag.ratchet.trials import in_parallel

Verdict = Literal["needed", "line-suffices", "obsolete", "inconclusive"]
Result = Literal["mistake", "clean", "unfinished", "void"]

RARE = 0.10
TRIALS = 29  # the fewest clean trials that put the 95% bound under 10%


@dataclass
class Tally:
    """`trials` counts the valid ones. The `unfinished` among them made no mistake, but may not have come to it."""

    trials: int = 0
    mistakes: int = 0
    void: int = 0
    unfinished: int = 0

    def add(self, result: Result) -> None:
        self.trials += result != "void"
        self.mistakes += result == "mistake"
        self.unfinished += result == "unfinished"
        self.void += result == "void"

    @property
    def bound(self) -> float:
        return upper_bound(self.mistakes, self.trials)

    @property
    def clear(self) -> bool:
        return self.mistakes == 0 and self.bound < RARE

    def __str__(self) -> str:
        return f"{self.mistakes} of {self.trials}"


async def fill(
    tally: Tally, wanted: int, sample: Callable[[], Awaitable[Result]], stop: Callable[[], bool], jobs: int
) -> None:
    """Sample until there are so many valid trials. Void ones are replaced, but no more of them than were wanted."""
    under_way = 0

    async def work() -> None:
        nonlocal under_way
        while tally.trials + under_way < wanted and tally.void < wanted and not stop():
            under_way += 1
            result = await sample()
            under_way -= 1
            tally.add(result)

    await in_parallel(jobs, work)


def decide(with_line: Tally, without: Tally, *, reproduced: bool, real_firings: int) -> tuple[Verdict, str]:
    if with_line.mistakes:
        p = p_lower(with_line.mistakes, with_line.trials, without.mistakes, without.trials)
        effect = "helps" if p < 0.05 else "doesn't measurably help"
        return (
            "needed",
            f"The mistake occurs even with the line ({with_line}; {without} without). The line {effect} (p = {p:.2g}).",
        )
    if with_line.clear and without.mistakes:
        return "line-suffices", f"The mistake occurs only without the line ({without}; {with_line} with it)."
    if not (with_line.clear and without.clear):
        return "inconclusive", (
            f"There are too few valid trials to rule the mistake out: {with_line} with the line and {without} without, "
            f"besides {with_line.void + without.void} void ones. It takes {TRIALS} clean ones."
        )
    if any(upper_bound(0, tally.trials - tally.unfinished) >= RARE for tally in (with_line, without)):
        cut = with_line.unfinished + without.unfinished
        return "inconclusive", f"No trial made the mistake, but {cut} were cut off and might have yet. Raise --steps."
    if not reproduced:
        return (
            "inconclusive",
            "No trial made the mistake, but no fork of this case ever has, so it may not be a fair test.",
        )
    if real_firings:
        return (
            "inconclusive",
            f"No trial made the mistake, but the guard has fired {real_firings} times in this model's real runs.",
        )
    bound = max(with_line.bound, without.bound)
    return (
        "obsolete",
        f"The mistake occurs in neither arm ({with_line} and {without}): under {bound:.1%}, at 95% confidence.",
    )
