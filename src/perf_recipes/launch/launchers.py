"""Making a job, and submitting it. A launcher is imported when it is named."""

import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.launch.result import Launch
from perf_recipes.launch.site import SLURM, TRAINJOB, WORKLOADRUN, Site
from perf_recipes.launch.staging import stage
from perf_recipes.launch.submit import answer_of, hand_over
from perf_recipes.resolve.stages import Subject

if TYPE_CHECKING:
    from perf_recipes.launch.job import Driver

_REMEDIES = {
    "--segment": "This Slurm does not support --segment, or has no block topology. Use --segment 0 to omit it.",
    "topology configuration": "If this Slurm has no block topology, use --segment 0.",
    "Invalid generic resource": "If this Slurm has no GPU GRES configured, use --no-gres.",
    'no matches for kind "WorkloadRun"': "Install the Cluster Readiness Engine, or try the other --api-group.",
    'no matches for kind "Train': "Install Kubeflow Trainer 2.",
    'no matches for kind "ComputeDomain"': "Install NVIDIA's DRA driver for GPUs.",
    "already exists": (
        "A job with this name already exists. Choose another --name, or delete the earlier job once it has ended and "
        "its logs are saved."
    ),
}
_NO_PYXIS = (
    "warning: srun on this host has no --container-image option (pyxis). If the compute nodes do not have pyxis "
    "either, cancel the job and resubmit with --no-container.\n"
)


def launch(launcher: str, words: Subject, site: Site | None = None) -> Launch:
    """Check a recipe, and write its job. Bad input raises `ConfigError`.

    Args:
        launcher: "slurm", "workloadrun" or "trainjob".
        words: A config, or the command line of `run_script.py`, in which a config can stand for the recipe:
            `[cfg, "--out", "/scratch/run"]`.
        site: The cluster's settings. Those of other launchers are passed over.
    """
    return write_job(launcher, words, site or Site())


def write_job(launcher: str, words: "Subject | Driver", site: Site) -> Launch:
    """The same, for a driver too."""
    from perf_recipes.launch import slurm, trainjob, workloadrun

    writers = {SLURM: slurm.slurm_script, WORKLOADRUN: workloadrun.workloadrun, TRAINJOB: trainjob.trainjob}
    if launcher not in writers:
        raise ConfigError(f"Unknown launcher {launcher}. Choose from {', '.join(writers)}.")
    return writers[launcher](words, site)


def package_manifest(site: Site | None = None) -> str:
    """This copy of the package as a ConfigMap. It is too large for `kubectl apply` without `--server-side`."""
    from perf_recipes.launch import package
    from perf_recipes.launch.kubernetes.lint import check_manifests
    from perf_recipes.launch.kubernetes.text import to_yaml

    check_manifests(documents := [package.config_map(site or Site())])
    return to_yaml(documents)


def submit_job(job: Launch, site: Site | None = None) -> str:
    """Hand the job to `sbatch` or `kubectl`, and return their answer. A refusal raises `TrainingError`.

    A Slurm job's software is staged first. Manifests are tried on the server first, so that a job that it
    refuses leaves nothing behind.
    """
    site = site or Site()
    try:
        if job.launcher == SLURM:
            if absent := [name for text in site.secrets if not os.environ.get(name := text.partition("=")[0])]:
                raise ConfigError(f"--secret {absent[0]} is not exported in this shell. Export it.", ["--secret"])
            return _submit_script(job, site)
        hand_over(["kubectl", "create", "--dry-run=server", "-f", "-"], job.text)
        apply = ["kubectl", "apply", "--server-side", "-f", "-"]
        applied = hand_over(apply, package_manifest(site)) if job.needs_package else ""
        return applied + hand_over(["kubectl", "create", "-f", "-"], job.text) + _unoffered(job)
    except TrainingError as error:
        remedies = [remedy for sign, remedy in _REMEDIES.items() if sign in str(error)]
        raise TrainingError("\n".join([str(error), *remedies])) from None


def _submit_script(job: Launch, site: Site) -> str:
    """What cannot be staged refuses nothing: the nodes may have a route out that this host lacks."""
    variables, failures = stage(job.staging) if job.staging and shutil.which("sbatch") else ({}, [])
    if site.log_dir and shutil.which("sbatch"):
        Path(site.log_dir).mkdir(parents=True, exist_ok=True)
    said = "".join(
        f"warning: {failure}. The job will try to fetch it, which requires internet access from the nodes.\n"
        for failure in failures
    )
    said += "" if site.no_container or _has_pyxis() else _NO_PYXIS
    return said + hand_over(["sbatch"], job.text, variables)


def _unoffered(job: Launch) -> str:
    """A pod that asks for a network card which no node has is pending for ever. Not everyone may list nodes."""
    if not job.resources:
        return ""
    try:
        nodes = json.loads(answer_of(["kubectl", "get", "nodes", "-o", "json"]))["items"]
    except (TrainingError, ValueError):
        return ""
    offered = {name for node in nodes for name in node.get("status", {}).get("allocatable", {})}
    absent = [name for name in job.resources if nodes and name not in offered]
    return "".join(
        f"warning: No node offers {name}, so the pods will stay Pending. Check --cloud and --limit.\n"
        for name in absent
    )


def _has_pyxis() -> bool:
    """A login node may lack it while the others have it, so its absence refuses nothing."""
    return shutil.which("srun") is None or "--container-image" in hand_over(["srun", "--help"], "")
