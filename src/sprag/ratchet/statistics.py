"""Exact bounds and tests for counts of trials."""

from math import comb, exp, lgamma, log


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
