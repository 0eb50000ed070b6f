"""A job as the script or the manifests of `launch`, pinned to its nodes."""

import dataclasses
import math
from pathlib import Path

from perf_recipes.accept import hostlists, probe
from perf_recipes.accept.cluster import Cluster, Launcher
from perf_recipes.accept.jobs import Job
from perf_recipes.launch import Launch, Site, durations
from perf_recipes.launch.job import Program
from perf_recipes.launch.sbatch import long_option
from perf_recipes.launch.slurm import slurm_script
from perf_recipes.launch.trainjob import trainjob

LABEL = "perf-recipes/acceptance"
_OURS = ("nodelist", "nodefile", "exclude", "job-name", "output", "error", "requeue")


def time_limit(job: Job, site: Site) -> int:
    """Seconds. It is what ends a job that hangs, with room for the first pull of an image."""
    if job.benchmark.is_soak:
        return math.ceil(1.5 * job.work.seconds) + 1800
    return durations.seconds(site.time, "--time") if site.time else 60 * math.ceil(3 * job.work.seconds / 60) + 1200


def variables(job: Job, cluster: Cluster) -> dict[str, str]:
    """Without NVLink between nodes, a rack's traffic takes the network."""
    return {"NCCL_MNNVL_ENABLE": "0"} if cluster.has_racks and job.benchmark.link == "network" else {}


def image_of(job: Job, cluster: Cluster, site: Site, launcher: Launcher) -> str | None:
    """The one that the launcher chooses for it."""
    return written(job, cluster, site, launcher).image if launcher != "local" else None


def written(job: Job, cluster: Cluster, site: Site, launcher: Launcher) -> Launch:
    """Under a name and a folder that stand for any. Raises `ConfigError` if it cannot be launched."""
    if launcher == "slurm":
        return for_slurm(job, cluster, site, "accept", Path("accept"))[0]
    return for_kubernetes(job, cluster, site, "accept", "accept")[0]


def _program(job: Job, cluster: Cluster) -> Program:
    gpu, is_fabric = cluster.gpu if cluster.has_gpus else None, job.benchmark.stage == "fabric"
    return Program(probe.MODULE, job.work.args, gpu, len(job.nodes), cluster.gpus_per_node, ranks=is_fabric)


def _pinned(job: Job, cluster: Cluster, site: Site, name: str) -> Site:
    return dataclasses.replace(
        site,
        name=name,
        time=f"{time_limit(job, site)}s",
        env=site.env | variables(job, cluster),
        cluster_nodes=None,
        rack_nodes=str(1 if job.benchmark.link == "network" else job.rack_nodes),
    )


def for_slurm(job: Job, cluster: Cluster, site: Site, name: str, folder: Path) -> tuple[Launch, Site]:
    """Its log and its run folder go in `folder`. A job whose node dies is not requeued, since it would wait for it."""
    options = [text for text in site.sbatch if long_option(text, "--sbatch")[0] not in _OURS]
    site = dataclasses.replace(
        _pinned(job, cluster, site, name),
        sbatch=[*options, f"nodelist={hostlists.compress(job.nodes)}", "no-requeue"],
        segment=None,
        log_dir=str(folder),
        no_gres=site.no_gres or not cluster.has_gpus,
        no_container=site.no_container or not (cluster.has_gpus or site.image),
    )
    if job.benchmark.stage == "training":
        return slurm_script([*job.work.args, f"--out={folder / 'run'}"], site), site
    return slurm_script(_program(job, cluster), site), site


def for_kubernetes(job: Job, cluster: Cluster, site: Site, name: str, run: str) -> tuple[Launch, Site]:
    """A TrainJob, labelled with its `run`. Its pods' logs are the evidence, so it needs no volume."""
    site = _pinned(job, cluster, site, name)
    site = dataclasses.replace(site, nodes=list(job.nodes), restarts="0", labels=site.labels | {LABEL: run})
    return trainjob(job.work.args if job.benchmark.stage == "training" else _program(job, cluster), site), site
