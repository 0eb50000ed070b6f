"""What a launcher returns."""

from dataclasses import dataclass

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
    """

    launcher: str
    name: str
    text: str
    warnings: list[str]
    resolution: Resolution
    needs_package: bool = False
