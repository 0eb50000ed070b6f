"""The search: run a trial, recalibrate, choose the next; then repeat the best and the recipe to measure the gain."""

import hashlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perf_recipes.launch.placement import START_UP
from perf_recipes.plan.trials.options import Option, Runnable
from perf_recipes.plan.trials.record import Trial, Tuning
from perf_recipes.plan.trials.surrogate import Outcome, Surrogate
from perf_recipes.results.timing import warm_up_steps

Runner = Callable[[Runnable, float], tuple[str, Outcome]]
"""Runs a config for at most so many seconds. Returns its run folder too."""

_TIMED_STEPS, _REPEATS, _FEWEST_REPEATS = 10, 3, 2
_LEAST_GAIN = 0.0002
"""The expected improvement below which a trial is not worth its GPUs."""
_PATIENCE, _MOST_FAILURES = 3, 4
"""How many times longer than expected a trial may take; and how many may fail before any has run."""


def steps_of(runnable: Runnable) -> int:
    """The length of a trial."""
    return warm_up_steps(runnable.config) + _TIMED_STEPS


def name_of(option: Option) -> str:
    """The same in every job, and empty for the recipe itself."""
    return hashlib.sha256(repr(option.changes).encode()).hexdigest()[:10] if option.changes else ""


@dataclass(frozen=True, slots=True)
class Limits:
    """When to stop.

    Attributes:
        deadline: By the loop's clock.
        trials: In the search, with the recipe's own and those that fail, and without the repeats.
        trial_seconds: For each; by default it follows from those that have run.
    """

    deadline: float = math.inf
    trials: int | None = None
    trial_seconds: float | None = None


class Loop:
    """It adds to `tuning`, and goes on from the trials that are there. `noted` is called after each new one."""

    def __init__(
        self,
        options: Sequence[Option],
        runnable: Callable[[Option], Runnable | None],
        runner: Runner,
        tuning: Tuning,
        limits: Limits,
        noted: Callable[[Trial], object] = lambda trial: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.options = {name_of(option): option for option in options}
        self.runnable, self.runner, self.tuning, self.limits = runnable, runner, tuning, limits
        self._noted, self._clock = noted, clock
        self._job = 1 + max((trial.job for trial in tuning.trials), default=0)
        self._surrogate = Surrogate(options)
        self._learn()

    def tune(self) -> None:
        """Search, and measure the gain unless an earlier job has done all of that."""
        was_done, count = self.tuning.result == "PASSED", len(self.tuning.trials)
        stopped = self.search()
        if not was_done or len(self.tuning.trials) > count:
            self._repeat()
        self.tuning.stopped = stopped

    def search(self, *, tries_all: bool = False) -> str:
        """Run trials, and return why they ended."""
        while True:
            searched = [trial for trial in self._evidence() if not trial.is_repeat]
            failures = [trial for trial in searched if trial.job == self._job and not trial.out_of_memory]
            if self.limits.trials is not None and len(searched) >= self.limits.trials:
                return f"{len(searched)} trials have run, as --measure asked"
            if self.tuning.finalist is None and len(failures) >= _MOST_FAILURES and not tries_all:
                return f"the first {len(failures)} trials failed"
            if (choice := self._choose()) is None:
                return "every candidate has been tried"
            gain, option = choice
            if gain < _LEAST_GAIN and self.tuning.finalist is not None and len(searched) > 1 and not tries_all:
                return "no other candidate is likely to be faster"
            # A small budget goes to trying something before it goes to repeats.
            repeats = 2 * (_REPEATS if len(searched) > 2 * _REPEATS else _FEWEST_REPEATS) - 1
            if not self._has_time(option, repeats if len(searched) > 1 else 0):
                return "the time is spent"
            self._run(option)

    def _choose(self) -> tuple[float, Option] | None:
        tried = {trial.option for trial in self._evidence()}
        if "" in self.options and "" not in tried:
            return math.inf, self.options[""]
        best = None if self.tuning.finalist is None else self.options[self.tuning.finalist]
        untried = [option for name, option in self.options.items() if name not in tried]
        return next((pair for pair in self._surrogate.ranked(untried, best) if self.runnable(pair[1])), None)

    def _evidence(self) -> list[Trial]:
        """If nothing ran in an earlier job, the fault was not its candidates', and may have been mended since."""
        jobs = {self._job, *(trial.job for trial in self.tuning.trials if trial.step_s)}
        return [
            one for one in self.tuning.trials if one.option in self.options and (one.job in jobs or one.out_of_memory)
        ]

    def _repeat(self) -> None:
        """In turns, so that a drift in the cluster's speed falls on both alike. A finalist that fails gives way."""
        while (finalist := self.tuning.finalist) is not None:
            here = [trial for trial in self.tuning.trials if trial.job == self._job]
            runs = {finalist: sum(trial.option == finalist and trial.is_repeat for trial in here)}
            own = [trial for trial in self._evidence() if not trial.option]
            # One failure of the recipe may have been a node's, and without it there is no gain to report.
            if any(trial.step_s for trial in own) or (len(own) == 1 and not own[0].out_of_memory):
                runs[""] = sum(not trial.option for trial in here)
            name = min(runs, key=lambda name: (runs[name], bool(name)))
            if runs[name] >= _REPEATS or not self._has_time(self.options[name], 0):
                return
            self._run(self.options[name], is_repeat=True)

    def _run(self, option: Option, *, is_repeat: bool = False) -> None:
        runnable, began = self.runnable(option), self._clock()
        assert runnable is not None
        expected_s, usual = self._surrogate.step_s(option), self._seconds(option)
        left = self.limits.deadline - began
        first = min(START_UP + _PATIENCE * steps_of(runnable) * expected_s, left / 2)
        allowed = self.limits.trial_seconds or (first if usual is None else _PATIENCE * usual + 60)
        self.tuning.stopped = None
        run, outcome = self.runner(runnable, min(allowed, left))
        if not outcome.step_s and self._clock() >= self.limits.deadline:
            return  # It was cut short, which says nothing against it.
        trial = Trial(
            option=name_of(option),
            layout=runnable.layout,
            overrides=list(runnable.overrides),
            warnings=list(runnable.warnings),
            run=run,
            job=self._job,
            is_repeat=is_repeat,
            expected_s=expected_s,
            seconds=self._clock() - began,
            step_s=outcome.step_s,
            allocated_gib=outcome.allocated_gib,
            out_of_memory=outcome.out_of_memory,
            error=outcome.error,
        )
        self.tuning.trials.append(trial)
        self._learn()
        self._noted(trial)

    def _learn(self) -> None:
        """The repeats measure the finalist, and so must not help to choose it, except by failing."""
        trials = self._evidence()
        self._surrogate.learn([
            (self.options[one.option], Outcome(one.step_s, one.allocated_gib, one.out_of_memory))
            for one in trials
            if not (one.is_repeat and one.step_s)
        ])  # fmt: skip
        failed = {trial.option for trial in trials if not trial.step_s and trial.option}
        ran = [trial.option for trial in trials if trial.step_s and trial.option not in failed]
        self.tuning.finalist = min(ran, key=lambda name: self._surrogate.step_s(self.options[name]), default=None)

    def _seconds(self, option: Option) -> float | None:
        """How long its trial should take, once any has run: the usual start-up, and its steps."""
        runnable = self.runnable(option)
        assert runnable is not None
        steps = steps_of(runnable)
        starts = [max(trial.seconds - steps * trial.step_s, 0) for trial in self.tuning.trials if trial.step_s]
        return statistics.median_high(starts) + steps * self._surrogate.step_s(option) if starts else None

    def _has_time(self, option: Option, repeats: int) -> bool:
        finalist = self.options.get(self.tuning.finalist or "", option)
        needed = (self._seconds(option) or 0) + repeats * (self._seconds(finalist) or 0)
        return self._clock() + 1.1 * needed < self.limits.deadline
