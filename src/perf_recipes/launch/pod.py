"""What a job's pods hold, whether a WorkloadRun or a TrainJob makes them."""

from dataclasses import dataclass

from perf_recipes.checks import Problem
from perf_recipes.launch import package
from perf_recipes.launch.job import Job
from perf_recipes.launch.kubernetes import parts
from perf_recipes.launch.kubernetes.lint import manifest_problems
from perf_recipes.launch.kubernetes.text import Manifest, literal, to_yaml
from perf_recipes.launch.mounts import holder
from perf_recipes.launch.node_script import NOTE_START, node_script
from perf_recipes.launch.result import Launch
from perf_recipes.launch.shell import quote
from perf_recipes.launch.software import Sources, clone_command
from perf_recipes.runtime.machine import NODE

CONFIG, SCRIPT = "/config", "train.sh"
COMMAND = ["/bin/bash", f"{CONFIG}/{SCRIPT}"]
JOB = "PERF_RECIPES_JOB"
"""A variable with the job's name, by which its pods are known whatever a controller calls them."""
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
    env, init_containers = parts.variables(_ONLINE | job.variables | {JOB: job.name}, site.secrets), []
    env.append({"name": NODE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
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
    sources = Sources(
        this_copy=f'[ ! -f {archive} ] || tar -xzmf {archive} --no-same-owner -C "$work/lib"',
        if_absent=f"Run: {_create(job)}" if site.package is None else "Check launch's --package.",
        stage=quote(site.stage) if site.stage else None,
        clone=f"{_WORKSPACE}/clone",
    )
    # The address starts with the name of the TrainJob, and a WorkloadRun has one for each group of nodes.
    out = f'{quote(site.log_dir)}/"${{PET_MASTER_ADDR%%-node-*}}"' if site.log_dir else '"$work/run"'
    script = node_script(job, python="python", sources=sources, out=out)
    script = f"{NOTE_START}\n{script}" if job.driver else script
    return Contents(f"#!/bin/bash\nset -euo pipefail\n{script}", env, volumes, mounts, init_containers)


def finish(launcher: str, job: Job, documents: list[Manifest], notes: list[str]) -> Launch:
    """Check the manifests, and write them under the notes."""
    job.problems.extend(Problem((), message) for message in manifest_problems(documents))
    warnings, ours = job.conclude(), job.site.package is None
    if ours:
        notes = [
            *notes,
            "The pods load perf-recipes from a ConfigMap. --submit creates it; to create it yourself, run:",
        ]
        notes.append(f"  {_create(job)}")
    if job.site.package != "installed" and not job.site.stage:
        notes = [
            *notes,
            "The pods install Megatron-Core with pip. Without internet access, use --stage or --package installed.",
        ]
    text = to_yaml(documents, "\n".join([job.summary, *notes]))
    devices = tuple(name for name, count in job.site.limits.items() if "/" in name and count != "0")
    return Launch(
        launcher, job.name, text, warnings, job.resolution, needs_package=ours, resources=devices, image=job.image
    )


def _create(job: Job) -> str:
    return _CREATE.format(f" -n {job.site.namespace}" if job.site.namespace else "")


def _check_storage(job: Job) -> None:
    job.warn_of_unmounted_paths(job.mounts, relative_too=True)
    source = job.site.package or ""
    if source not in ("", "installed") and "://" not in source and not holder(source, job.mounts):
        job.warn(
            "--package",
            f"--package {source!r} is not under any --mount, so the job will find it only if it is in the image.",
        )
    if job.site.stage and not holder(job.site.stage, job.mounts):
        job.warn(
            "--stage",
            f"--stage {job.site.stage!r} is not under any --mount, so the pods will find it only if it is in the "
            "image.",
        )
    flag, out = ("--out", job.out) if job.out else ("--log-dir", job.site.log_dir)
    folder = job.cfg.checkpoint.save or out
    mount = holder(folder, job.mounts) if folder else None
    if job.cfg.checkpoint.save_interval and (mount is None or mount.read_only):
        job.refuse(
            "--out",
            "The run saves checkpoints, but not to a writable volume, so they would be lost when the pods are "
            "deleted. Put them on a volume that every node can write: --mount CLAIM:/runs --out /runs/NAME.",
        )
    if job.driver and not (out and holder(out, job.mounts)):
        job.refuse(
            "--out",
            "The results would be lost when the pods are deleted. Put them on a volume that every node can write: "
            "--mount CLAIM:/runs --out /runs/NAME.",
        )
    elif out and (mount := holder(out, job.mounts)) and mount.read_only:
        job.refuse(flag, f"{flag} {out!r} is on a read-only mount. Choose another directory.")
    elif out and mount is None and not job.cfg.checkpoint.save_interval:
        job.warn(
            flag, f"{flag} {out!r} is not under any --mount, so the run directory will be lost when its pod is deleted."
        )
