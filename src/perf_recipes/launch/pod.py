"""What a job's pods hold, whether a WorkloadRun or a TrainJob makes them."""

from dataclasses import dataclass

from perf_recipes.checks import Problem
from perf_recipes.launch import package
from perf_recipes.launch.job import Job
from perf_recipes.launch.kubernetes import parts
from perf_recipes.launch.kubernetes.lint import manifest_problems
from perf_recipes.launch.kubernetes.text import Manifest, literal, to_yaml
from perf_recipes.launch.mounts import holder
from perf_recipes.launch.node_script import clone_command, node_script
from perf_recipes.launch.result import Launch

CONFIG, SCRIPT = "/config", "train.sh"
COMMAND = ["/bin/bash", f"{CONFIG}/{SCRIPT}"]
_PACKAGE, _WORKSPACE = "/perf-recipes", "/mnt/workspace"
_CREATE = "perf-recipes launch package{} | kubectl apply --server-side -f -"
# --hf-model and --pretrained_checkpoint read the Hub, whatever the image's own default.
_ONLINE = {"TRANSFORMERS_OFFLINE": "0", "HF_HUB_OFFLINE": "0"}


@dataclass(frozen=True, slots=True)
class Contents:
    """The script, which is to be mounted as `COMMAND` has it, and lists for the pod and its container."""

    script: str
    env: list[Manifest]
    volumes: list[Manifest]
    volume_mounts: list[Manifest]
    init_containers: list[Manifest]


def contents(job: Job) -> Contents:
    """Adds to the job's problems whatever the pods could not read or keep."""
    site = job.site
    _check_storage(job)
    volumes, mounts = parts.volumes(job.mounts)
    env, init_containers = parts.variables(_ONLINE | job.variables, site.secrets), []
    if site.package is None:  # Optional, so that a pod without it fails with a sentence and does not wait for ever.
        volumes.append({"name": "perf-recipes", "configMap": {"name": package.config_map_name(), "optional": True}})
        mounts.append({"name": "perf-recipes", "mountPath": _PACKAGE})
    if site.clone:
        volumes.append({"name": "workspace", "emptyDir": {"medium": "Memory"}})
        mounts.append(workspace := {"name": "workspace", "mountPath": _WORKSPACE})
        init_containers.append(
            {
                "name": "clone",
                "image": job.image,
                "command": [literal(word) for word in (*clone_command(site), f"{_WORKSPACE}/clone")],
                "env": parts.variables(site.env, site.secrets),
                "volumeMounts": [workspace],
            }
        )
    archive = f"{_PACKAGE}/{package.ARCHIVE}"
    script = node_script(
        job,
        python="python",
        this_copy=f'[ ! -f {archive} ] || tar -xzmf {archive} --no-same-owner -C "$work/lib"',
        if_absent=f"Run: {_create(job)}" if site.package is None else "Check launch's --package.",
        out='"$work/run"',
        clone=f"{_WORKSPACE}/clone",
    )
    return Contents(f"#!/bin/bash\nset -euo pipefail\n{script}", env, volumes, mounts, init_containers)


def finish(launcher: str, job: Job, documents: list[Manifest], notes: list[str]) -> Launch:
    """Check the manifests, and write them under the notes."""
    job.problems.extend(Problem((), message) for message in manifest_problems(documents))
    warnings, ours = job.conclude(), job.site.package is None
    if ours:
        notes = [*notes, "Its pods take perf-recipes from a ConfigMap. --submit creates that, and so does:"]
        notes.append(f"  {_create(job)}")
    text = to_yaml(documents, "\n".join([job.summary, *notes]))
    return Launch(launcher, job.name, text, warnings, job.resolution, needs_package=ours)


def _create(job: Job) -> str:
    return _CREATE.format(f" -n {job.site.namespace}" if job.site.namespace else "")


def _check_storage(job: Job) -> None:
    job.warn_of_unmounted_paths(job.mounts, relative_too=True)
    source = job.site.package or ""
    if source not in ("", "installed") and "://" not in source and not holder(source, job.mounts):
        job.warn("--package", f"--package {source!r} is on no --mount, so the job finds it only if the image has it.")
    folder = job.cfg.checkpoint.save or job.out
    mount = holder(folder, job.mounts) if folder else None
    if job.cfg.checkpoint.save_interval and (mount is None or mount.read_only):
        job.refuse(
            "--out",
            "The run saves checkpoints, and they would be lost with its pods. Put them on a volume that every node "
            "can write: --mount CLAIM:/runs --out /runs/NAME.",
        )
    if job.out and (mount := holder(job.out, job.mounts)) and mount.read_only:
        job.refuse("--out", f"--out {job.out!r} is on a read-only mount. Choose another folder.")
    elif job.out and mount is None and not job.cfg.checkpoint.save_interval:
        job.warn("--out", f"--out {job.out!r} is on no --mount, so the run folder will be lost with its pod.")
