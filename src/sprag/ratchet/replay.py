"""Judging past calls in their order, and counting each guard's chances and breaks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from sprag.checks.guard import Guard, Hit, lines_for
from sprag.checks.trail import Trail
from sprag.core.effects import Effect


class Replay:
    """`judge` each effect, then `note` it.

    A guard about order is judged once for each change to its files, and again after it has refused a call.
    """

    def __init__(self, guards: Sequence[Guard], *, lenient: bool = False) -> None:
        self.guards, self.trail = guards, Trail(lenient)
        self._judged_at: dict[str, int] = {}
        self._follows_order = any(guard.looks_at == "trail" for guard in guards)

    def judge(self, effect: Effect) -> dict[str, list[Hit]]:
        """The hits of each guard that had its chance, which are none if it was kept."""
        found = {}
        for guard in self.guards:
            if guard.run or not guard.had_its_chance(effect, self.trail):
                continue
            if guard.looks_at == "trail":
                latest = max((tick for path, tick in self.trail.changed.items() if guard.covers(path)), default=0)
                if latest == self._judged_at.get(guard.id) and not any(guard.covers(it.path) for it in effect.files):
                    continue
                self._judged_at[guard.id] = latest
            found[guard.id] = guard.hits(effect, self.trail)
        return found

    def refused(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._judged_at.pop(id, None)

    def note(self, effect: Effect, *, exact: bool) -> None:
        result = effect.result
        if exact or not (result and result.is_error):
            self.trail.count_lines(lines_for(self.guards, effect))
        if self._follows_order and result and (exact or result.exit_code is not None or not result.is_error):
            # Of what a command is only guessed to write, a log or a file that is cleared away is no work.
            files = [file for file in effect.files if exact or effect.edit or file.after]
            self.trail.note(replace(effect, files=files), result.exit_code, exact=exact)


@dataclass(frozen=True)
class Break:
    """`place` is a run's id or a commit's. `step` is 0 in a commit."""

    time: int
    place: str
    step: int
    evidence: str


@dataclass
class Record:
    """One guard's history: the times of its `chances`, and its `breaks`."""

    chances: list[int] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)

    def add(self, hits: Sequence[Hit], time: int, place: str, step: int, evidence: str) -> None:
        if not (hits and hits[0].broke):
            self.chances.append(time)
            self.breaks += [Break(time, place, step, evidence)] if hits else []

    def since(self, time: int) -> "Record":
        return Record([it for it in self.chances if it >= time], [it for it in self.breaks if it.time >= time])

    def latest(self, count: int) -> list[Break]:
        return sorted(self.breaks, key=lambda it: (it.time, it.step), reverse=True)[:count]

    @classmethod
    def of(cls, records: Iterable["Record"]) -> "Record":
        whole = cls()
        for record in records:
            whole.chances += record.chances
            whole.breaks += record.breaks
        return whole
