"""Following a TrainJob or a WorkloadRun. Its pods' logs are copied as they grow, since a controller may delete them."""

import json
import queue
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Generator
from pathlib import Path

from perf_recipes.errors import TrainingError
from perf_recipes.launch.kubernetes.text import Manifest
from perf_recipes.launch.pod import JOB
from perf_recipes.launch.submit import answer_of
from perf_recipes.launch.submitted import Ending, Submitted

_JOB_SET = "jobset.sigs.k8s.io/jobset-name"
_ENDINGS = {"Failed": False, "ValidationFailed": False, "Complete": True, "Succeeded": True}
_PAUSE = 2


def watch(job: Submitted, logs: Path) -> Generator[str, None, Ending]:
    """The pods' lines, and one for each change of state. `logs` gets a folder for each group of pods."""
    kubectl = kubectl_in(job.namespace)
    copies, said = PodLogs(kubectl, logs), ""
    try:
        while True:
            try:
                found = json.loads(answer_of([*kubectl, "get", job.job, "--ignore-not-found", "-o", "json"]) or "null")
                listed = pods_of_jobs(kubectl)
            except TrainingError as error:
                if is_lasting(error):
                    raise
                ending, words = None, f"The cluster is unreachable: {str(error).strip()[-200:]}\n"
            else:
                copies.follow(pods := listed.get(job.name, []))
                ending = Ending(None, f"{job.job} no longer exists") if found is None else ending_of(found)
                words = f"{job.name}: {states_of(pods)}.\n"
            if ending:
                break
            yield from [said := words] if words != said else []
            until = time.monotonic() + _PAUSE
            while time.monotonic() < until:
                yield from copies.new_lines()
                time.sleep(0.1)
        copies.finish()
    finally:
        copies.stop()
    yield from copies.new_lines()
    return ending


def kubectl_in(namespace: str | None) -> list[str]:
    """The start of a command. With no namespace, kubectl supplies its own."""
    return ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]


def is_lasting(error: TrainingError) -> bool:
    """Whether asking again would get the same refusal."""
    return "Forbidden" in str(error) or "doesn't have a resource type" in str(error)


class PodLogs:
    """The copies of one job's logs."""

    def __init__(self, kubectl: list[str], folder: Path) -> None:
        self._kubectl, self._folder = kubectl, folder
        self._copiers, self._lines = dict[str, _Copier](), queue.SimpleQueue[str]()

    def follow(self, pods: list[Manifest]) -> None:
        """Call it with each new listing of the job's pods."""
        for pod in filter(_has_started, pods):
            if (uid := pod["metadata"]["uid"]) not in self._copiers:
                self._copiers[uid] = _Copier(self._kubectl, pod, self._folder, self._lines)
            self._copiers[uid].resume(running=pod["status"]["phase"] == "Running")

    def new_lines(self) -> list[str]:
        """Those copied since the last call."""
        return [self._lines.get() for _ in range(self._lines.qsize())]

    def finish(self) -> None:
        """Wait a little for the last lines. Pods may outlive their job's end."""
        until = time.monotonic() + 30
        while time.monotonic() < until and any(copier.is_busy for copier in self._copiers.values()):
            time.sleep(0.1)

    def stop(self) -> None:
        for copier in self._copiers.values():
            copier.stop()


def pods_of_jobs(kubectl: list[str]) -> dict[str, list[Manifest]]:
    """The namespace's pods that a launcher of ours made, by their job's name."""
    found: dict[str, list[Manifest]] = {}
    for pod in json.loads(answer_of([*kubectl, "get", "pods", "-l", _JOB_SET, "-o", "json"]))["items"]:
        entries = [entry for one in pod["spec"]["containers"] for entry in one.get("env", ())]
        for name in {entry.get("value", "") for entry in entries if entry["name"] == JOB}:
            found.setdefault(name, []).append(pod)
    return found


def _has_started(pod: Manifest) -> bool:
    return pod.get("status", {}).get("phase") in ("Running", "Succeeded", "Failed")


def ending_of(found: Manifest) -> Ending | None:
    """`None` while the job goes on."""
    holding = {one["type"]: one for one in found.get("status", {}).get("conditions", ()) if one["status"] == "True"}
    if (kind := next((kind for kind in _ENDINGS if kind in holding), None)) is None:
        return None
    why = (holding[kind].get("message") or "").rstrip(".")
    return Ending(_ENDINGS[kind], f"{found['metadata']['name']} ended as {kind}" + f": {why}" * bool(why))


def states_of(pods: list[Manifest]) -> str:
    """In a few words."""
    counts = Counter(map(_state, pods))
    return ", ".join(f"{count} pod{'s' * (count > 1)} {state}" for state, count in counts.items()) or "no pods yet"


def _state(pod: Manifest) -> str:
    """With why it is pending, such as ImagePullBackOff."""
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    reasons = [one.get("state", {}).get("waiting", {}).get("reason") for one in containers]
    reasons += [one.get("message") for one in status.get("conditions", ()) if one.get("reason") == "Unschedulable"]
    reason = next(filter(None, reasons), None)
    return str(status.get("phase", "Pending")) + f" ({reason})" * bool(reason)


class _Copier:
    """One pod's log, to a file. A stream that breaks goes on from the last line that the file has."""

    def __init__(self, kubectl: list[str], pod: Manifest, logs: Path, lines: queue.SimpleQueue[str]) -> None:
        about = pod["metadata"]
        self._command = [*kubectl, "logs", "--follow", "--timestamps", "--container=node", about["name"]]
        self._path, self._lines = logs / about["labels"][_JOB_SET] / f"{about['name']}.log", lines
        self._process: subprocess.Popen[bytes] | None = None
        self._thread, self._is_whole = threading.Thread(), False

    @property
    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def resume(self, *, running: bool) -> None:
        if self.is_busy or (self._is_whole and self._process and self._process.returncode == 0):
            return
        self._is_whole = not running
        self._path.parent.mkdir(parents=True, exist_ok=True)
        last, count = b"", 0
        with self._path.open("a+b") as file:
            file.seek(0)
            for line in file:
                stamp = line.partition(b" ")[0]
                last, count = stamp, count + 1 if stamp == last else 1
        since = [f"--since-time={last.decode(errors='replace')}"] if last else []
        self._process = subprocess.Popen(
            [*self._command, *since], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self._thread = threading.Thread(target=self._copy, args=(self._process, last, count), daemon=True)
        self._thread.start()

    def _copy(self, process: subprocess.Popen[bytes], last: bytes, count: int) -> None:
        """The server goes back to a whole second. The file has `count` lines with the stamp `last`, and all before."""
        assert process.stdout is not None
        with process, self._path.open("ab", buffering=0) as file:
            for line in process.stdout:
                stamp, _, text = line.partition(b" ")
                if count and stamp <= last:
                    count -= stamp == last
                else:
                    count = 0
                    file.write(line.removesuffix(b"\n") + b"\n")
                    self._lines.put(text.decode(errors="replace").removesuffix("\n") + "\n")

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._thread.join()
