"""`tuning.json`: every trial of a tuning, and the gain that they show."""

import json
import math
import os
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from perf_recipes.errors import ConfigError
from perf_recipes.logs import Verdict, read_lines

FORMAT_VERSION = 1
RECORD, WINNER = "tuning.json", "winner.yaml"
IN_LOG = "tuning record: "
"""What precedes the record in the log of a job whose folder its submitter cannot see."""
_STUDENT = (12.706, 4.303, 3.182, 2.776)
"""The half-width of a 95% interval in standard errors, for 1 to 4 degrees of freedom."""


@dataclass(frozen=True, slots=True)
class Trial:
    """One short run.

    Attributes:
        option: What names its config among the tuning's options; empty for the recipe itself.
        overrides: What makes that config of the user's command line.
        job: Which of the tuning's jobs ran it, from 1. Only runs of one job are compared, as they had the same nodes.
        is_repeat: Whether it ran after the search, to measure the gain.
        expected_s: The step time that the earlier trials led to expect.
        seconds: From its start to its end.
    """

    option: str
    layout: str
    overrides: list[str]
    warnings: list[str]
    run: str
    job: int
    is_repeat: bool
    expected_s: float
    seconds: float
    step_s: float | None
    allocated_gib: float | None
    out_of_memory: bool
    error: str


class Comparison(NamedTuple):
    """Each noise is the half-width of a 95% interval. A figure that too few runs leave open is `None`.

    Attributes:
        step_noise_s: For one more run of the winner.
        gain: In tokens per second, as a share of the recipe's.
    """

    winner: Trial
    step_s: float
    step_noise_s: float | None
    recipe_step_s: float | None
    gain: float | None
    gain_noise: float | None


@dataclass(slots=True)
class Tuning:
    """A tuning as far as it has come.

    Attributes:
        subject: A digest of the config and of what was typed, which a job that resumes must share.
        finalist: The `option` that the search found fastest.
        stopped: Why the search ended; `None` while it runs, or if its job was killed.
    """

    title: str
    subject: str
    folder: str
    budget_gpu_hours: float
    spent_gpu_hours: float = 0
    finalist: str | None = None
    stopped: str | None = None
    trials: list[Trial] = field(default_factory=list)

    @property
    def comparison(self) -> Comparison | None:
        """The finalist against the recipe. The trial for which it was chosen may have been lucky, and is left out."""
        timed = [trial for trial in self.trials if trial.step_s]
        if not (own := [trial for trial in timed if trial.option == self.finalist]):
            return None
        recipe = [trial for trial in timed if not trial.option and trial.job == own[-1].job]
        repeats = [trial for trial in own if trial.job == own[-1].job and (trial.is_repeat or not trial.option)]
        ours, theirs = ([trial.step_s or 0 for trial in runs] for runs in (repeats or own[-1:], recipe))
        groups = [ours, theirs] if self.finalist and theirs else [ours]
        freedom = sum(len(group) - 1 for group in groups) if repeats else 0
        squares = sum(len(group) * statistics.pvariance(map(math.log, group)) for group in groups)
        spread = _STUDENT[min(freedom, len(_STUDENT)) - 1] * math.sqrt(squares / freedom) if freedom else None
        recipe_s = statistics.fmean(theirs) if theirs else None
        gain = recipe_s / statistics.fmean(ours) - 1 if recipe_s else None
        gain_noise = None
        if gain is not None and spread is not None:
            gain_noise = (1 + max(gain, 0)) * spread * math.sqrt(1 / len(ours) + 1 / len(theirs))
        winner, times = (recipe[-1], theirs) if gain is not None and gain <= 0 else (own[-1], ours)
        step_s = statistics.fmean(times)
        step_noise_s = None if spread is None else step_s * spread * math.sqrt(1 + 1 / len(times))
        return Comparison(winner, step_s, step_noise_s, recipe_s, gain and max(gain, 0.0), gain_noise)

    @property
    def result(self) -> Verdict:
        """It passes once the search has ended, and the winner has been repeated enough to know its noise."""
        if (found := self.comparison) is None:
            return Verdict.FAILED if self.stopped and self.trials else Verdict.INCOMPLETE
        tried_another = any(trial.option for trial in self.trials)
        return (
            Verdict.PASSED if self.stopped and tried_another and found.step_noise_s is not None else Verdict.INCOMPLETE
        )

    def to_json(self) -> dict[str, Any]:
        """What the file holds, and `--json` prints."""
        figures: dict[str, Any] = dict.fromkeys((*Comparison._fields, "overrides", "recipe", "beyond_noise"))
        if found := self.comparison:
            figures |= found._asdict() | {"winner": found.winner.layout, "overrides": found.winner.overrides}
            figures["recipe"] = str(Path(self.folder, WINNER))
            if found.gain is not None and found.gain_noise is not None:
                figures["beyond_noise"] = found.gain > found.gain_noise
        return {"version": FORMAT_VERSION, "result": self.result.value, **figures, **asdict(self)}


def load_tuning(folder: str | os.PathLike[str]) -> Tuning:
    """Read the folder of a tuning, which may still be running. Raises `ConfigError` if it is not one."""
    if not (path := Path(folder, RECORD)).is_file():
        raise ConfigError(f"{folder} has no {RECORD}. Give the --out directory of a tuning whose job has started.")
    tuning = _parse(path.read_text(encoding="utf-8", errors="replace"), str(path))
    tuning.folder = os.fspath(folder)
    return tuning


def tuning_in_logs(logs: Iterable[Path]) -> Tuning | None:
    """The record that the first node printed as it ended."""
    for log in logs:
        for line in read_lines(log, longest=1 << 22):
            if text := line.partition(IN_LOG)[2]:
                return _parse(text, str(log))
    return None


def _parse(text: str, source: str) -> Tuning:
    """From what `to_json` gave. The figures are worked out anew from the trials."""
    try:
        document = json.loads(text)
        if (version := document["version"]) != FORMAT_VERSION:
            raise ConfigError(f"{source} has format version {version}. Upgrade perf-recipes to read it.")
        values = {one.name: document[one.name] for one in fields(Tuning)}
        tuning = Tuning(**values)
        tuning.trials = [Trial(**trial) for trial in document["trials"]]
        tuning.to_json()
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ConfigError(f"{source} is damaged. Restore it, or tune again with another --out.") from None
    return tuning
