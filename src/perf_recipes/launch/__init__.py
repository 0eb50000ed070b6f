"""From a recipe to a cluster: Slurm scripts and Kubernetes manifests. Nothing here loads torch."""

from perf_recipes.callable_package import calls
from perf_recipes.launch.launchers import launch, package_manifest, submit_job
from perf_recipes.launch.result import Launch
from perf_recipes.launch.site import Site, load_site

__all__ = ["Launch", "Site", "launch", "load_site", "package_manifest", "submit_job"]

calls(__name__, launch)
