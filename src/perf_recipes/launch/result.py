"""What a launcher returns."""

from dataclasses import dataclass

from perf_recipes.launch.staging import Staging
from perf_recipes.resolve import Resolution


@dataclass(frozen=True, slots=True)
class Launch:
    """A job that has passed its checks.

    Attributes:
        launcher: "slurm", "workloadrun" or "trainjob".
        name: The job's name.
        text: The script or the manifests.
        warnings: What its user should know.
        resolution: The config that its ranks will resolve.
        needs_package: Whether it mounts the ConfigMap of `package_manifest`, which `submit_job` creates.
        staging: What `submit_job` puts on a Slurm cluster's shared folder first.
        out: The run folder of a Slurm job, with `%j` for its number and `%%` for a percent sign.
        resources: The devices that its pods ask for, beside GPUs.
        image: Its container's, if it has one.
    """

    launcher: str
    name: str
    text: str
    warnings: list[str]
    resolution: Resolution
    needs_package: bool = False
    staging: Staging | None = None
    out: str | None = None
    resources: tuple[str, ...] = ()
    image: str | None = None
