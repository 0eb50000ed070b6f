"""One round of jobs: submit those that have no outcome, as their nodes come free, and wait for all."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from perf_recipes.accept.folder import CANCELLED, Folder, Setting
from perf_recipes.accept.hostlists import compress
from perf_recipes.accept.jobs import Job, Outcome
from perf_recipes.accept.launching import image_of
from perf_recipes.accept.outcomes import outcome_of
from perf_recipes.accept.plan_file import AcceptancePlan
from perf_recipes.accept.schedulers import Scheduler, State
from perf_recipes.accept.stages import HEALTH
from perf_recipes.accept.text import span
from perf_recipes.errors import TrainingError
from perf_recipes.launch import durations
from perf_recipes.launch.kubernetes.watch import is_lasting

_RELEASED = ".released"
_LONGEST_PAUSE = 10  # Everyone shares the controller.
_GRACE_S = 60
"""How long a node may be out of service, or a log be missing, before that is believed."""


class Dispatcher:
    """All that it must remember is in the folder, so it may be killed at any point."""

    def __init__(
        self, folder: Folder, plan: AcceptancePlan, setting: Setting, scheduler: Scheduler, say: Callable[[str], None]
    ) -> None:
        self._folder, self._plan, self._setting, self._scheduler, self._say = folder, plan, setting, scheduler, say
        self._said, self._since = set[str](), dict[tuple[str, str], float]()
        self._images: dict[tuple[str, int], str | None] = {}

    def outcomes(self, jobs: list[Job]) -> list[Outcome]:
        """Raises `TrainingError` if the scheduler refuses a job, or the acceptance is cancelled."""
        found = {job.name: self._folder.outcome(job.name) for job in jobs}
        began, pause = time.monotonic(), 0.2 if self._setting.launcher == "local" else 1.0
        if left := [job for job in jobs if found[job.name] is None]:
            count, sizes = len(left), span(len(job.nodes) for job in left)
            self._say(f"{jobs[0].benchmark.name}: {count} job{'s' * (count > 1)} of {sizes} node{'s' * (sizes != '1')}")
        held = jobs
        while (held := self._release(held)) or left:
            self._stop_if_cancelled()
            if not (left and self._step(left)):
                time.sleep(min(pause + (time.monotonic() - began) / 120, _LONGEST_PAUSE))
            found |= {job.name: self._folder.outcome(job.name) for job in left}
            left = [job for job in left if found[job.name] is None]
        return [outcome for job in jobs if (outcome := found[job.name])]

    def _release(self, jobs: list[Job]) -> list[Job]:
        """Free what ended jobs hold, even if they ended before a kill. The result is those that may still hold any."""
        held = []
        for job in jobs:
            folder = self._folder.job(job.name)
            if self._folder.outcome(job.name) is None:
                held.append(job)
            elif not (folder / _RELEASED).exists() and (record := self._folder.record(job.name)):
                try:
                    self._scheduler.release(record["name"], folder)
                except TrainingError as error:
                    self._once(f"Could not clean up a finished job; will retry: {error}")
                    held.append(job)
                else:
                    (folder / _RELEASED).touch()
        return held

    def _stop_if_cancelled(self) -> None:
        if (self._folder.path / CANCELLED).exists():
            raise TrainingError("The acceptance test was cancelled. Run the same command to resume it.")

    def _once(self, words: str) -> None:
        if words and words not in self._said:
            self._said.add(words)
            self._say(words)

    def _has_lasted(self, key: tuple[str, str], seconds: float) -> bool:
        return time.monotonic() - self._since.setdefault(key, time.monotonic()) >= seconds

    def _step(self, jobs: list[Job]) -> bool:
        """Whether any job ended."""
        records = {job.name: record for job in jobs if (record := self._folder.record(job.name))}
        try:
            folders = {one["name"]: self._folder.job(name) for name, one in records.items()}
            states = self._scheduler.states(folders, copy_logs=True)
            down = self._scheduler.out_of_service()
            self._stop_if_cancelled()
            self._since = {key: at for key, at in self._since.items() if key[0] != "node" or key[1] in down}
            known = [(job, one) for job in jobs if (one := records.get(job.name)) and one["name"] in states]
            flying = [job for job, one in known if not self._settle(job, one, states[one["name"]], down)]
        except TrainingError as error:
            self._stop_if_cancelled()
            if is_lasting(error):
                raise
            self._once(f"The scheduler is unreachable; will retry: {str(error)[-200:]}")
            return False
        submitted = {job.name for job, _ in known}
        self._submit([job for job in jobs if job.name not in submitted], flying, down)
        return len(flying) < len(known)

    def _settle(self, job: Job, record: dict[str, Any], state: State, down: dict[str, str]) -> bool:
        """Record its outcome, if it has one by now."""
        name, submitted, logs, outcome = record["name"], record["at"], self._folder.logs(job.name), None
        lost = {node: f"the node {down[node]} (since a job was submitted to it)" for node in job.nodes if node in down}
        if ending := state.ending:
            kubernetes = self._setting.launcher == "kubernetes"
            outcome = outcome_of(job, logs, ending, self._plan, kubernetes=kubernetes)
            # A shared folder can show the end of a log late.
            if (
                outcome.error
                and not outcome.blamed
                and ending.succeeded
                and not self._has_lasted(("log", name), _GRACE_S)
            ):
                return False
            if outcome.error and not outcome.blamed and (lost or state.was_stopped):
                outcome = Outcome(ending.words, blamed=lost, is_unknown=not lost)
        elif any(self._is_believed(node, down[node]) for node in lost):
            outcome = Outcome(f"{compress(lost)} went out of service", blamed=lost)
        elif not state.has_started:
            if time.time() - submitted > durations.seconds(self._plan.longest_wait, "longest_wait"):
                outcome = Outcome(
                    f"the job did not start within {self._plan.longest_wait}: {state.words}", is_unknown=True
                )
            elif time.time() - submitted > _GRACE_S:
                self._once(f"{job.benchmark.name}: a job is still pending: {state.words}")
        if outcome is None:
            return False
        self._folder.finish(job.name, replace(outcome, details=outcome.details | {"image": record["image"]}))
        if outcome.error:
            self._say(f"{job.benchmark.name} on {compress(job.nodes)}: {outcome.error}")
        self._release([job])
        return True

    def _is_believed(self, node: str, words: str) -> bool:
        """A node that only fails to answer, or is not Ready, may be back in a moment."""
        return "is down" in words or "is drained" in words or self._has_lasted(("node", node), _GRACE_S)

    def _submit(self, waiting: list[Job], flying: list[Job], down: dict[str, str]) -> None:
        busy = {node for job in flying for node in job.nodes}
        for job in waiting:
            if lost := {node: f"the node {down[node]}" for node in job.nodes if node in down}:
                if any(self._is_believed(node, down[node]) for node in lost):
                    never_ran = job.benchmark.name == HEALTH and "allocatable" not in str(lost)
                    error = next(iter(lost.values())) if never_ran else f"{compress(lost)} went out of service"
                    self._folder.finish(
                        job.name, Outcome(error, blamed={} if never_ran else lost, is_unknown=never_ran)
                    )
            elif not (busy & set(job.nodes) or len(flying) >= (1 if job.alone else self._plan.side_by_side)):
                if not self._hand_over(job, others=bool(flying)):
                    return
                flying.append(job)
                busy.update(job.nodes)

    def _hand_over(self, job: Job, *, others: bool) -> bool:
        """A refusal while others run may be a limit on the number of jobs, so it is tried again later."""
        self._stop_if_cancelled()
        earlier = self._folder.record(job.name)
        name = (
            earlier["name"] if earlier else f"accept-{job.benchmark.stage}-{self._setting.run}-{secrets.token_hex(4)}"
        )
        about = {"benchmark": job.benchmark.name, "nodes": job.nodes, "args": job.work.args}
        if (kind := (job.benchmark.name, len(job.nodes))) not in self._images:  # Finding it writes the whole job.
            self._images[kind] = image_of(job, self._plan.cluster, self._setting.site, self._setting.launcher)
        self._folder.begin(job.name, {"name": name, "at": time.time(), "image": self._images[kind], **about})
        try:
            self._once(self._scheduler.submit(job, name, self._folder.job(job.name)))
        except TrainingError as error:
            if not others and not self._scheduler.out_of_service().keys() & set(job.nodes):
                raise TrainingError(
                    f"{error}\nNo results are lost. Fix this error, then run the same command to resume."
                ) from None
            self._once(f"The scheduler rejected a job; will retry: {error}")
            return False
        return True
