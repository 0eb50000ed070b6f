"""What the trials so far say of the options that have not run, and which of those to run next.

Speed is a Gaussian process over the logarithm of measured over predicted step time. Its kernel lets each constant of
the cost model be off, and each size and switch have an effect that the model lacks. The next trial is the one with the
greatest expected improvement (Jones et al. 1998), times its chance of running at all.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import NormalDist

from perf_recipes.plan.trials.options import Option

_NORMAL = NormalDist()
# Standard deviations, of logarithms.
_OVERALL, _CONSTANT, _DISPATCHER, _SIZE, _SWITCH = 1.0, 0.2, 0.2, 0.005, 0.01
_LEAST_KNOWN = ("dispatcher", "graphs", "EP overlap", "TP overlap", "recompute")
"""The traits that get `_SWITCH`."""
_DOUBTS = {1.0: 0.8, 3.0: 0.15, 9.0: 0.05}
"""Factors on all those deviations but the first, with their prior weights: a cluster may be far from the model."""
_NOISES = {0.01: 0.8, 0.03: 0.15, 0.1: 0.05}
"""Between runs, with their prior weights."""
_MEMORY, _MEMORY_OF_ONE = 0.08, 0.02
"""Of the memory model's error: what all layouts share, and what each has besides."""
_MEMORY_ERRORS = [step / 100 for step in range(-40, 81)]
_SURPRISE = 1e-4
"""The least likelihood of any result, so that one that the others contradict rules nothing out."""
_BLAME = 0.9
"""The chance that a trial which failed did so for one of its settings."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a trial ended. It failed if it has no `step_s`."""

    step_s: float | None = None
    allocated_gib: float | None = None
    """The fullest GPU's peak."""
    out_of_memory: bool = False
    error: str = ""
    status: int = 0


Seen = Sequence[tuple[Option, Outcome]]


class Surrogate:
    """The options under a cost model that `learn` recalibrates."""

    def __init__(self, options: Sequence[Option]) -> None:
        features = {option: dict(_features(option)) for option in options}
        names = list(dict.fromkeys(name for own in features.values() for name in own))
        self._vectors = {option: [own.get(name, 0.0) for name in names] for option, own in features.items()}
        self.learn([])

    def learn(self, seen: Seen) -> None:
        """From all the trials so far, and no longer from those of an earlier call."""
        timed = [(option, outcome.step_s) for option, outcome in seen if outcome.step_s]
        self._timed = [option for option, _ in timed]
        errors = [math.log(step_s / option.step_s) for option, step_s in timed]
        best = -math.inf
        for doubt, noise in product(_DOUBTS, _NOISES):
            factor = _cholesky([self._covariances(option, doubt) for option in self._timed], noise**2)
            whitened = _solve(factor, errors)
            evidence = math.log(_DOUBTS[doubt] * _NOISES[noise]) - math.sumprod(whitened, whitened) / 2
            evidence -= sum(math.log(row[-1]) for row in factor)
            if evidence > best:
                best, self._doubt, self._factor, self._whitened = evidence, doubt, factor, whitened
        self._memory = _memory_errors(seen)
        ran = {trait for option in self._timed for trait in option.traits.items()}
        failed = [option for option, outcome in seen if not outcome.step_s and not outcome.out_of_memory]
        self._suspects = [suspects for option in failed if (suspects := option.traits.items() - ran)]

    def step_s(self, option: Option) -> float:
        """The likeliest step time."""
        return option.step_s * math.exp(math.sumprod(self._projected(option), self._whitened))

    def chance(self, option: Option) -> float:
        """That it neither runs out of memory, nor fails as a trial with some of its settings did."""
        fits = math.sumprod(self._memory.values(), _fits(option, self._memory))
        return fits * math.prod(1 - _BLAME * len(one & option.traits.items()) / len(one) for one in self._suspects)

    def ranked(self, options: Sequence[Option], best: Option | None) -> list[tuple[float, Option]]:
        """With the share of the step time of `best` that each is expected to save, from the greatest."""
        if best is None:  # Anything that runs is a gain.
            fastest = min((option.step_s for option in options), default=0)
            scored = [(self.chance(option) * fastest / option.step_s, option) for option in options]
            return sorted(scored, key=lambda pair: -pair[0])
        scored, projected, best_s = [], self._projected(best), self.step_s(best)
        for option in options:
            own = self._projected(option)
            gain = math.log(best_s / option.step_s) - math.sumprod(own, self._whitened)
            prior = self._doubt * math.dist(self._vectors[option], self._vectors[best])
            spread = math.sqrt(max(prior**2 - math.dist(own, projected) ** 2, 1e-8))
            expected = gain * _NORMAL.cdf(gain / spread) + spread * _NORMAL.pdf(gain / spread)
            scored.append((expected * self.chance(option) if expected > 1e-6 else 0.0, option))
        return sorted(scored, key=lambda pair: -pair[0])

    def _covariances(self, option: Option, doubt: float) -> list[float]:
        own = self._vectors[option]
        return [_OVERALL**2 + doubt**2 * math.sumprod(own, self._vectors[other]) for other in self._timed]

    def _projected(self, option: Option) -> list[float]:
        return _solve(self._factor, self._covariances(option, self._doubt))


def _features(option: Option) -> Iterator[tuple[object, float]]:
    """Independent causes of error, each scaled by its standard deviation."""
    for name, slope in option.slopes.items():
        yield name, slope * _CONSTANT
        if name.startswith("dispatch"):  # The cost model has one rate for all libraries.
            yield (name, option.traits.get("dispatcher")), slope * _DISPATCHER
    for trait in option.traits.items():
        yield trait, _SWITCH if trait[0] in _LEAST_KNOWN else _SIZE


def _fits(option: Option, errors: Iterable[float]) -> list[float]:
    """The chance, if the memory model is low by each of these. Its margin is for what may or may not be needed."""
    memory = option.memory
    margin = math.log(memory.needed_gib / memory.peak_used_gib)
    spare = math.log((memory.capacity_gib or math.inf) / memory.peak_used_gib) - margin / 4
    width = math.sqrt(2) * math.hypot(_MEMORY_OF_ONE, margin / 3)
    return [math.erfc((error - spare) / width) / 2 for error in errors]


def _memory_errors(seen: Seen) -> dict[float, float]:
    """The errors that the memory model may have, with their weights, from peaks and from running out or not."""
    factors = [_bell(0, _MEMORY)]
    for option, outcome in seen:
        if outcome.out_of_memory or outcome.step_s:
            factors.append([fits if outcome.step_s else 1 - fits for fits in _fits(option, _MEMORY_ERRORS)])
        if outcome.allocated_gib:
            factors.append(_bell(math.log(outcome.allocated_gib / option.memory.peak_allocated_gib), _MEMORY_OF_ONE))
    weights = [math.prod(each + _SURPRISE for each in column) for column in zip(*factors, strict=True)]
    total = sum(weights) or 1
    return {error: one / total for error, one in zip(_MEMORY_ERRORS, weights, strict=True) if one > total / 1e4}


def _bell(mean: float, deviation: float) -> list[float]:
    return [math.exp(-(((error - mean) / deviation) ** 2) / 2) for error in _MEMORY_ERRORS]


def _cholesky(matrix: list[list[float]], diagonal: float) -> list[list[float]]:
    """The rows of the lower factor, with `diagonal` added first. Planning needs no NumPy, and these are a few rows."""
    factor: list[list[float]] = []
    for index, row in enumerate(matrix):
        start = _solve(factor, row[:index])
        factor.append([*start, math.sqrt(row[index] + diagonal - math.sumprod(start, start))])
    return factor


def _solve(factor: list[list[float]], values: Sequence[float]) -> list[float]:
    solved: list[float] = []
    for row, value in zip(factor, values, strict=True):
        solved.append((value - math.sumprod(row[:-1], solved)) / row[-1])
    return solved
