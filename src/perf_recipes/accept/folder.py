"""The output folder, which holds all the state of an acceptance. Each file appears whole or not at all."""

import dataclasses
import datetime
import hashlib
import io
import json
import os
import secrets
import shutil
import tarfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from perf_recipes.accept.cluster import Launcher
from perf_recipes.accept.jobs import Outcome
from perf_recipes.accept.plan_file import AcceptancePlan, load_plan, save_plan
from perf_recipes.errors import ConfigError
from perf_recipes.files.writing import replace_text
from perf_recipes.launch import Site

FORMAT_VERSION = 1
PLAN, STATE, REPORT, PAGE, ARCHIVE = "plan-as-run.yaml", "state.json", "report.json", "report.html", "evidence.tar.gz"
SUMS, CANCELLED = "SHA256SUMS", "cancelled"
_JOB, _OUTCOME = "job.json", "outcome.json"


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, slots=True)
class Setting:
    """`state.json`.

    Attributes:
        run: What tells this acceptance's jobs from all others.
        reruns: The verdict and the failed nodes before each rerun.
    """

    launcher: Launcher
    site: Site
    run: str = field(default_factory=lambda: secrets.token_hex(4))
    started: str = field(default_factory=now)
    reruns: list[dict[str, Any]] = field(default_factory=list)


def write_json(path: Path, document: dict[str, Any]) -> None:
    replace_text(path, json.dumps({"version": FORMAT_VERSION} | document, indent=1) + "\n")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        version = document.pop("version")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(
            f"{path} is damaged. Restore it, or start a new acceptance test with another --out."
        ) from None
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, but this perf-recipes reads version {FORMAT_VERSION}. Upgrade "
            "perf-recipes."
        )
    return document


class Folder:
    """A job is in flight from when its `job.json` is written until its `outcome.json` is."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    @property
    def is_started(self) -> bool:
        return (self.path / STATE).exists()

    def _require_started(self) -> None:
        if not self.is_started:
            raise ConfigError(
                f"{self.path} contains no acceptance test. Pass the --out directory of `perf-recipes accept run`."
            )

    def save(self, plan: AcceptancePlan, setting: Setting) -> None:
        save_plan(plan, new := self.path / f".{PLAN}")
        new.replace(self.path / PLAN)
        write_json(self.path / STATE, asdict(setting))

    def load(self) -> tuple[AcceptancePlan, Setting]:
        self._require_started()
        state = _read_json(self.path / STATE)
        state["site"] = Site(**state["site"])
        return load_plan(self.path / PLAN), Setting(**state)

    def report(self) -> dict[str, Any]:
        self._require_started()
        return {"version": FORMAT_VERSION} | _read_json(self.path / REPORT)

    def job(self, name: str) -> Path:
        return self.path / "jobs" / name

    def record(self, name: str) -> dict[str, Any] | None:
        """What was written before the job was submitted."""
        return _read_json(path) if (path := self.job(name) / _JOB).exists() else None

    def begin(self, name: str, record: dict[str, Any]) -> None:
        self.job(name).mkdir(parents=True, exist_ok=True)
        write_json(self.job(name) / _JOB, record)

    def outcome(self, name: str) -> Outcome | None:
        if not (path := self.job(name) / _OUTCOME).exists():
            return None
        found = _read_json(path)
        return Outcome(**{one.name: found[one.name] for one in dataclasses.fields(Outcome)})

    def finish(self, name: str, outcome: Outcome) -> None:
        self.job(name).mkdir(parents=True, exist_ok=True)
        write_json(self.job(name) / _OUTCOME, asdict(outcome) | {"ended": now()})

    def in_flight(self) -> dict[str, dict[str, Any]]:
        paths = sorted(self.path.glob(f"jobs/*/{_JOB}"))
        return {path.parent.name: _read_json(path) for path in paths if not path.with_name(_OUTCOME).exists()}

    def last_ending(self) -> str | None:
        """When the last job's outcome was read."""
        return max((str(_read_json(path)["ended"]) for path in self.path.glob(f"jobs/*/{_OUTCOME}")), default=None)

    def logs(self, name: str) -> list[Path]:
        """The job's own, or its pods'. Its run folder's log repeats them."""
        return sorted(
            path for path in self.job(name).rglob("*.log") if "run" not in path.relative_to(self.job(name)).parts
        )

    def set_aside(self, name: str) -> None:
        """The job will be run afresh, and what it left stays among the evidence."""
        if self.job(name).exists():
            (earlier := self.path / "earlier").mkdir(exist_ok=True)
            shutil.move(self.job(name), earlier / f"{name}-{len(list(earlier.glob(f'{name}-*'))) + 1}")

    def archive(self) -> str:
        """Pack the plan and all that the jobs left, with checksums. Returns the SHA-256 of the list of those."""
        paths = [self.path / PLAN, *sorted(self.path.glob("jobs/**/*")), *sorted(self.path.glob("earlier/**/*"))]
        sums, new = [], self.path / f".{ARCHIVE}"
        with tarfile.open(new, "w:gz", compresslevel=6) as archive:

            def add(name: str, content: bytes) -> None:
                member = tarfile.TarInfo(f"evidence/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

            for path in paths:
                name = path.relative_to(self.path).as_posix()
                if path.is_file() and not path.name.startswith(".") and "/checkpoints/" not in name:
                    add(name, content := path.read_bytes())
                    sums.append(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
            add(SUMS, listed := "".join(sums).encode())
        new.replace(self.path / ARCHIVE)
        return hashlib.sha256(listed).hexdigest()


def load_report(out: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON report of an acceptance. While that goes on, it is of the rounds that have ended."""
    return Folder(out).report()
