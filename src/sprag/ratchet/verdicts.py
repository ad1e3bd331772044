"""From counts of trials to a verdict. A false `obsolete` is the worst result, so every doubt counts against it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import comb, exp, lgamma, log
from typing import Literal

Verdict = Literal["needed", "line-suffices", "obsolete", "inconclusive"]
Result = Literal["mistake", "clean", "unfinished", "void"]

RARE = 0.10
TRIALS = 29  # the fewest clean trials that put the 95% bound under 10%
REFUSED = "The hook {hook} refused their answers. See why with `sprag show TRIAL`, before you raise --steps."


def _at_most(k: int, n: int, rate: float) -> float:
    """The chance of k or fewer events in n trials."""
    ways = (lgamma(n + 1) - lgamma(i + 1) - lgamma(n - i + 1) for i in range(k + 1))
    return sum(exp(way + i * log(rate) + (n - i) * log(1 - rate)) for i, way in enumerate(ways))


def upper_bound(k: int, n: int, alpha: float = 0.05) -> float:
    """The one-sided Clopper-Pearson bound on a rate, after k events in n trials."""
    low, high = 0.0, 1.0
    for _ in range(40 if k < n else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if _at_most(k, n, middle) > alpha else (low, middle)
    return high


def interval(k: int, n: int) -> tuple[float, float]:
    """The two-sided 95% Clopper-Pearson interval."""
    return round(1 - upper_bound(n - k, n, 0.025), 4), round(upper_bound(k, n, 0.025), 4)


def p_lower(k: int, n: int, other_k: int, other_n: int) -> float:
    """Fisher's one-sided p-value for the first rate being lower than the other."""
    events = k + other_k
    return sum(comb(n, i) * comb(other_n, events - i) for i in range(k + 1)) / comb(n + other_n, events)


@dataclass
class Tally:
    """One arm's counts. `trials` are the valid ones; the `unfinished` among them may not have come to the mistake.

    `refused_by` names a stop hook that kept one of those from finishing.
    """

    trials: int = 0
    mistakes: int = 0
    void: int = 0
    unfinished: int = 0
    refused_by: str = ""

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

    @property
    def is_cut_short(self) -> bool:
        """Whether too few trials came to their own end to rule the mistake out."""
        return upper_bound(0, self.trials - self.unfinished) >= RARE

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

    workers = [asyncio.create_task(work()) for _ in range(jobs)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


def decide(with_line: Tally, without: Tally, *, reproduced: bool, real_firings: int) -> tuple[Verdict, str]:
    if with_line.mistakes and not without.trials:
        return "needed", f"The mistake occurs even with the line ({with_line}). --full measures whether the line helps."
    if with_line.mistakes:
        p = p_lower(with_line.mistakes, with_line.trials, without.mistakes, without.trials)
        effect = "helps" if p < 0.05 else "doesn't measurably help"
        found = f"The mistake occurs even with the line ({with_line}; {without} without)."
        return "needed", f"{found} The line {effect} (p = {p:.2g})."
    if with_line.clear and without.mistakes and not with_line.is_cut_short:
        return "line-suffices", f"The mistake occurs only without the line ({without}; {with_line} with it)."
    if not (with_line.clear and (without.clear or without.mistakes)):
        return "inconclusive", (
            f"There are too few valid trials to rule the mistake out: {with_line} with the line and {without} without, "
            f"besides {with_line.void + without.void} void ones. It takes {TRIALS} clean ones."
        )
    clean = "No trial made the mistake"
    if with_line.is_cut_short or without.is_cut_short:
        cut, arm = with_line.unfinished + without.unfinished, " with the line" if without.mistakes else ""
        hook = with_line.refused_by or without.refused_by
        advice = REFUSED.format(hook=hook) if hook else "Raise --steps."
        return "inconclusive", f"{clean}{arm}, but {cut} were cut off and might have yet. {advice}"
    if not reproduced:
        return "inconclusive", f"{clean}, but no fork of this case ever has, so it may not be a fair test."
    if real_firings:
        return "inconclusive", f"{clean}, but the guard has fired {real_firings} times in this model's real runs."
    bound = max(with_line.bound, without.bound)
    found = f"The mistake occurs in neither arm ({with_line} and {without})"
    return "obsolete", f"{found}: under {bound:.1%}, at 95% confidence."
