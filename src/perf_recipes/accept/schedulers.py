"""Submitting jobs to Slurm, Kubernetes or this machine, and asking after all of them at once.

A job is known by a name that is written down before it is submitted, so a lost answer cannot lead to a second one.
"""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from perf_recipes.accept import launching, local_job, probe
from perf_recipes.accept.cluster import Cluster, Launcher, kubernetes_nodes, read_sinfo
from perf_recipes.accept.jobs import Job
from perf_recipes.errors import TrainingError
from perf_recipes.launch import Site, slurm_watch, submit_job
from perf_recipes.launch.kubernetes.watch import PodLogs, ending_of, kubectl_in, pods_of_jobs, states_of
from perf_recipes.launch.submit import answer_of
from perf_recipes.launch.submitted import TRAINJOBS, Ending

_NO_VERDICT = ("CANCELLED", "PREEMPTED", "DEADLINE")


@dataclass(frozen=True, slots=True)
class State:
    """How a job stands. One that `was_stopped` by a person or a policy says nothing of its nodes."""

    words: str
    has_started: bool = True
    ending: Ending | None = None
    was_stopped: bool = False


class Scheduler(Protocol):
    """Jobs are given as names with their folders. A scheduler that is out of reach raises `TrainingError`."""

    def submit(self, job: Job, name: str, folder: Path) -> str:
        """Returns its warnings."""

    def states(self, jobs: Mapping[str, Path], *, copy_logs: bool = False) -> dict[str, State]:
        """A job of which there is no trace is left out. One caller at a time may `copy_logs` to the jobs' folders."""

    def out_of_service(self) -> dict[str, str]:
        """Nodes that can run no job, with what is said of each."""

    def release(self, name: str, folder: Path) -> None:
        """End the job if it has not ended, and free what it holds."""

    def close(self) -> None:
        """Stop watching. The jobs go on."""


def scheduler_of(launcher: Launcher, cluster: Cluster, site: Site, run: str) -> Scheduler:
    """`run` tells this acceptance's jobs from all others."""
    kind = _Slurm if launcher == "slurm" else _Kubernetes if launcher == "kubernetes" else _Local
    return kind(cluster, site, run)


class _Base:
    def __init__(self, cluster: Cluster, site: Site, run: str) -> None:
        self._cluster, self._site, self._run = cluster, site, run

    def close(self) -> None:
        return None


class _Slurm(_Base):
    def submit(self, job: Job, name: str, folder: Path) -> str:
        script, site = launching.for_slurm(job, self._cluster, self._site, name, folder)
        (folder / "job.sh").write_text(script.text, encoding="utf-8")
        *warnings, answer = submit_job(script, site).strip().splitlines()
        (folder / "sbatch.txt").write_text(answer + "\n", encoding="utf-8")
        return "\n".join(warnings)

    def states(self, jobs: Mapping[str, Path], *, copy_logs: bool = False) -> dict[str, State]:
        listing = answer_of(["squeue", "--noheader", "--all", "--me", "--states=all", "--format=%T|%r|%j"])
        queued = {name: (state, reason) for state, reason, name in (row.split("|", 2) for row in listing.splitlines())}
        found = {name: queued.get(name) or self._remembered(name, folder) for name, folder in jobs.items()}
        return {name: self._state(*state) for name, state in found.items() if state}

    def _remembered(self, name: str, folder: Path) -> tuple[str, str] | None:
        """The queue soon forgets a job. Its number is in sbatch's answer, or in the name of its log."""
        numbers = [log.stem.rpartition("-")[2] for log in folder.glob(f"{name}-*.log")]
        with contextlib.suppress(FileNotFoundError):
            numbers += (folder / "sbatch.txt").read_text(encoding="utf-8").split()[3:4]
        return slurm_watch.state_of(numbers[0]) if numbers else None

    def _state(self, state: str, reason: str) -> State:
        if state == slurm_watch.FORGOTTEN:
            return State(state, ending=Ending(None, "Slurm no longer has a record of the job"))
        if state in slurm_watch.ENDED:
            return State(state, True, Ending(state == "COMPLETED", f"the job ended as {state}"), state in _NO_VERDICT)
        return State(state + f" ({reason})" * (reason not in ("", "None")), has_started=state != "PENDING")

    def out_of_service(self) -> dict[str, str]:
        listing = answer_of(["sinfo", "--noheader", "--all", "--Node", "--format=%N||%T||"])
        return {node.name: node.faults[0] for node in read_sinfo(listing, None, {}) if node.faults}

    def release(self, name: str, folder: Path) -> None:
        if (state := self.states({name: folder}).get(name)) and not state.ending:
            answer_of(["scancel", f"--name={name}"])


class _Kubernetes(_Base):
    def __init__(self, cluster: Cluster, site: Site, run: str) -> None:
        super().__init__(cluster, site, run)
        self._kubectl = kubectl_in(site.namespace)
        self._logs: dict[str, PodLogs] = {}

    def submit(self, job: Job, name: str, folder: Path) -> str:
        self.release(name, folder)  # A submission that was cut off may have made the objects before the TrainJob.
        manifests, site = launching.for_kubernetes(job, self._cluster, self._site, name, self._run)
        (folder / "job.yaml").write_text(manifests.text, encoding="utf-8")
        answer = submit_job(manifests, site)
        (folder / "kubectl.txt").write_text(answer, encoding="utf-8")
        return "\n".join(line for line in answer.splitlines() if line.lower().startswith("warning"))

    def states(self, jobs: Mapping[str, Path], *, copy_logs: bool = False) -> dict[str, State]:
        listing = answer_of([*self._kubectl, "get", TRAINJOBS, "-l", f"{launching.LABEL}={self._run}", "-o", "json"])
        objects = {item["metadata"]["name"]: item for item in json.loads(listing)["items"]}
        all_pods, found = pods_of_jobs(self._kubectl), {}
        for name, folder in jobs.items():
            if name in objects:
                logs, pods = self._logs.setdefault(name, PodLogs(self._kubectl, folder)), all_pods.get(name, [])
                logs.follow(pods if copy_logs else [])
                if ending := ending_of(objects[name]):
                    logs.finish()
                logs.new_lines()
                started = bool(pods) and all(pod.get("status", {}).get("phase", "Pending") != "Pending" for pod in pods)
                found[name] = State(states_of(pods), started, ending)
            elif (folder / "kubectl.txt").exists():
                found[name] = State("gone", True, Ending(None, "its TrainJob was deleted"), was_stopped=True)
        return found

    def out_of_service(self) -> dict[str, str]:
        nodes = {node.name: node.faults for node in kubernetes_nodes(Site())}
        faults = {name: nodes.get(name, ["is no longer a GPU node of the cluster"]) for name in self._cluster.names}
        return {name: found[0].partition(". ")[0].rstrip(".") for name, found in faults.items() if found}

    def release(self, name: str, folder: Path) -> None:
        """A node can be in one ComputeDomain only, so a job's objects must go before the next job can start."""
        if logs := self._logs.pop(name, None):
            logs.stop()
        if (manifests := folder / "job.yaml").exists():
            answer_of([*self._kubectl, "delete", "--ignore-not-found", "--wait=false", "-f", str(manifests)])

    def close(self) -> None:
        for logs in self._logs.values():
            logs.stop()


class _Local(_Base):
    def __init__(self, cluster: Cluster, site: Site, run: str) -> None:
        super().__init__(cluster, site, run)
        self._children: list[subprocess.Popen[bytes]] = []

    def submit(self, job: Job, name: str, folder: Path) -> str:
        stage, each = job.benchmark.stage, self._cluster.gpus_per_node
        training = ["perf_recipes.cli.run_script", *job.work.args, f"--out={folder / 'run'}"]
        order = local_job.Order(
            training if stage == "training" else [probe.MODULE, *job.work.args],
            [node for node in job.nodes for _ in range(each if stage in ("fabric", "training") else 1)],
            launching.time_limit(job, self._site),
        )
        hidden = {} if self._cluster.has_gpus else {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self._children.append(local_job.start(order, folder, {**os.environ, **hidden, **self._site.env}))
        return ""

    def states(self, jobs: Mapping[str, Path], *, copy_logs: bool = False) -> dict[str, State]:
        self._children = [child for child in self._children if child.poll() is None]
        found = {}
        for name, folder in jobs.items():
            if local_job.is_running(folder):
                found[name] = State("RUNNING")
            elif (status := local_job.status(folder)) is not None:
                found[name] = State("ended", ending=Ending(status == 0, f"the job ended with status {status}"))
            elif (folder / local_job.PID).exists():
                found[name] = State("gone", True, Ending(None, "the job was killed"), was_stopped=True)
        return found

    def out_of_service(self) -> dict[str, str]:
        return {}

    def release(self, name: str, folder: Path) -> None:
        if local_job.is_running(folder):
            try:
                os.killpg(int((folder / local_job.PID).read_text(encoding="ascii")), signal.SIGKILL)
            except ProcessLookupError:
                return
            except (OSError, ValueError) as error:
                raise TrainingError(f"The job in {folder} could not be stopped: {error}") from None
