"""Decide whether a figure is better than another by more than their noise. docs/improve.md states the rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

STEADY_RUNS = 3  # An evaluator that gives the same figure this often in a row has no noise.
NOISY_RUNS = 6
FALSE_ACCEPT_RATE = 0.02  # For a whole run. Each attempt gets an equal part of it.

Evaluate = Callable[[], float]


class Comparison(NamedTuple):
    values: list[float]  # The figures that stand for the attempt.
    result: str  # better, not-better or within-noise.


def measure(first: float, evaluate: Evaluate) -> list[float]:
    """Return enough figures of one tree to know their noise."""
    values = [first]
    while len(values) < (STEADY_RUNS if is_steady(values) else NOISY_RUNS):
        values.append(evaluate())
    return values


@dataclass
class NoiseRule:
    """Compares each attempt of a run with the best so far."""

    better: str  # min or max.
    attempts: int
    has_varied: bool = False  # Whether one tree has given two figures. A few equal ones may then be luck.

    def compare(self, best: Sequence[float], first: float, evaluate: Evaluate) -> Comparison:
        """Judge an attempt whose first figure is known. The evaluator is run again only while it may still win."""

        def gain(values: Sequence[float]) -> float:
            return (mean(best) - mean(values)) * (1 if self.better == "min" else -1)

        if gain([first]) <= 0:
            return Comparison([first], "not-better")
        # The first figure is left out of the test: it was chosen for being good.
        fresh: list[float] = []
        while len(fresh) < NOISY_RUNS:
            fresh.append(evaluate())
            self.has_varied |= fresh[-1] != first or not is_steady(best)
            if len(fresh) + 1 == STEADY_RUNS and not self.has_varied:
                return Comparison([first, *fresh], "better")
            if len(fresh) > 1 and gain(fresh) <= 0:
                return Comparison(fresh, "within-noise")
        is_real = chance_of_luck(best, fresh, gain(fresh)) <= FALSE_ACCEPT_RATE / self.attempts
        return Comparison(fresh, "better" if is_real else "within-noise")


def is_steady(values: Sequence[float]) -> bool:
    return min(values) == max(values)


def mean(values: Sequence[float]) -> float:
    """Return the mean, which for equal values is exactly that value."""
    return values[0] if is_steady(values) else math.fsum(value / len(values) for value in values)


def spread(values: Sequence[float]) -> float:
    """Return the standard deviation, or 0 for a single value."""
    centre = mean(values)
    return math.hypot(*(value - centre for value in values)) / math.sqrt(max(1, len(values) - 1))


def chance_of_luck(one: Sequence[float], other: Sequence[float], gain: float) -> float:
    """Return the one-sided p-value of Welch's t-test for a positive difference of the means."""
    # Equal figures on one side of a noisy evaluator may be luck too, so that side gets the other's noise.
    spreads = spread(one) or spread(other), spread(other) or spread(one)
    errors = spreads[0] / math.sqrt(len(one)), spreads[1] / math.sqrt(len(other))
    if not (error := math.hypot(*errors)):
        return 0.0
    freedom = 1 / ((errors[0] / error) ** 4 / (len(one) - 1) + (errors[1] / error) ** 4 / (len(other) - 1))
    return student_tail(gain / error, max(1, round(freedom)))


def student_tail(t: float, freedom: int) -> float:
    """Return the chance that Student's t exceeds `t`, by its finite series for whole degrees of freedom."""
    angle, is_odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    term, total = math.cos(angle) if is_odd else 1.0, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
    return (1 - inside) / 2
