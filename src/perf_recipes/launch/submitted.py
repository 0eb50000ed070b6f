"""A job that a scheduler has, as a folder from which it can be followed again."""

import dataclasses
import datetime
import json
import re
from dataclasses import dataclass
from pathlib import Path

from perf_recipes.config import ConfigContainer, load_config, save_config
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.launch.result import Launch
from perf_recipes.launch.sbatch import log_pattern
from perf_recipes.launch.site import API_GROUPS, SLURM, TRAINJOB, WORKLOADRUN, Site
from perf_recipes.launch.submit import answer_of

FORMAT_VERSION = 1
TRAINJOBS = "trainjobs.trainer.kubeflow.org"
_RECORD, _CONFIG = "job.json", "job.yaml"


@dataclass(frozen=True, slots=True)
class Ending:
    """How the scheduler says a job ended. `succeeded` is `None` if it no longer knows."""

    succeeded: bool | None
    words: str


@dataclass(frozen=True, slots=True)
class Submitted:
    """`job.json`.

    Attributes:
        job: Slurm's number, or the object as kubectl names it.
        log: A Slurm job's.
        out: Its run folder.
        tunes: Whether it is a job of `tune`, whose folder holds trials.
    """

    launcher: str
    name: str
    job: str
    namespace: str | None
    log: str | None
    out: str | None
    thresholds: dict[str, str]
    tunes: bool = False

    @staticmethod
    def record(job: Launch, site: Site, answer: str, *, tunes: bool = False) -> Path:
        """Write the folder of a job, given what `submit_job` returned."""
        if job.launcher == SLURM:
            if not (found := re.search(r"^Submitted batch job (\d+)", answer, re.MULTILINE)):
                raise TrainingError(
                    "sbatch printed no job ID, so --wait cannot follow the job. Check squeue before resubmitting: "
                    "the job may be queued."
                )
            log, out = (_filled(text, job.name, found[1]) for text in (_log_of(found[1], site), job.out or ""))
            one = Submitted(SLURM, job.name, found[1], None, log, out, {}, tunes)
            folder = Path(site.log_dir or "runs", f"{job.name}-{found[1]}.job")
        else:
            kind = f"workloadruns.{site.api_group or API_GROUPS[0]}"
            kind = TRAINJOBS if job.launcher == TRAINJOB else kind
            tests = site.thresholds if job.launcher == WORKLOADRUN else {}
            one = Submitted(job.launcher, job.name, f"{kind}/{job.name}", site.namespace, None, None, tests, tunes)
            folder = Path("runs", f"{job.name}-{datetime.datetime.now():%Y%m%d-%H%M%S}.job")
        folder.mkdir(parents=True, exist_ok=True)
        save_config(job.resolution.config, folder / _CONFIG)
        text = json.dumps({"version": FORMAT_VERSION} | dataclasses.asdict(one), indent=2)
        (folder / _RECORD).write_text(f"{text}\n", encoding="utf-8")
        return folder

    @staticmethod
    def load(folder: Path) -> tuple["Submitted", ConfigContainer]:
        """The job, and the config that it was given."""
        try:
            fields = json.loads((folder / _RECORD).read_bytes())
            if (version := fields.pop("version")) != FORMAT_VERSION:
                raise ConfigError(f"{folder} has format version {version}. Upgrade perf-recipes to read it.")
            return Submitted(**fields), load_config(folder / _CONFIG)
        except ConfigError:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise ConfigError(f"{folder} is not a job directory. Use the one that `launch --wait` printed.") from None


def _log_of(number: str, site: Site) -> str:
    """Slurm's own answer, since --sbatch or a variable may have moved it."""
    try:
        found = re.search(r"^ *StdOut=(.+)", answer_of(["scontrol", "show", "job", number]), re.MULTILINE)
    except (TrainingError, ConfigError):
        found = None
    return found[1] if found else log_pattern(site)


def _filled(pattern: str, name: str, number: str) -> str:
    path = re.sub("%[%xj]", lambda found: {"%%": "%", "%x": name, "%j": number}[found[0]], pattern)
    return str(Path(path).absolute())
