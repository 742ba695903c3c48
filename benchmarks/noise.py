"""Simulate the rule by which `--improve` keeps an attempt: how often it keeps luck, and how often a real gain.

python benchmarks/noise.py [NIGHTS]
"""

import random
import sys
from collections.abc import Callable

from supervisor.outcome import noise

Draw = Callable[[random.Random], float]
NOISES: dict[str, Draw] = {
    "normal": lambda rng: rng.gauss(0, 1),
    "uniform": lambda rng: rng.uniform(-1.73, 1.73),
    "skewed, as timings are": lambda rng: rng.expovariate(1),
    "normal, rounded to its deviation": lambda rng: round(rng.gauss(0, 1)),
    "one of two values": lambda rng: rng.choice((-1, 1)),
}


def night(draw: Draw, rng: random.Random, attempts: int, tried: int, gain: float) -> tuple[bool, float]:
    """Return whether any of `tried` attempts with this true gain is kept, and the evaluator's runs for each."""
    runs = 0

    def evaluate() -> float:
        nonlocal runs
        runs += 1
        return draw(rng) - gain

    best, rule = noise.measure(draw(rng), lambda: draw(rng)), noise.NoiseRule("min", attempts)
    for number in range(1, tried + 1):
        if rule.compare(best, evaluate(), evaluate).result == "better":
            return True, runs / number
    return False, runs / tried


def main() -> None:
    nights, rng = int(sys.argv[1]) if sys.argv[1:] else 2000, random.Random(0)
    for name, draw in NOISES.items():
        found = [night(draw, rng, 20, 20, 0) for _ in range(nights)]
        kept, runs = (sum(column) / nights for column in zip(*found, strict=True))
        print(f"{name}: {kept:.1%} of nights keep one of 20 attempts with no gain; {runs:.1f} runs an attempt")
    for gain in (1, 2, 3, 4, 5):
        kept = sum(night(NOISES["normal"], rng, 20, 1, gain)[0] for _ in range(nights)) / nights
        print(f"a true gain of {gain} standard deviations is kept {kept:.0%} of the time")


if __name__ == "__main__":
    main()
