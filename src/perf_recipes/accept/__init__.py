"""Accepting a cluster: planning its jobs, running them, finding the nodes to blame, and the report. No torch."""

from perf_recipes.accept.cluster import Cluster, find_cluster
from perf_recipes.accept.folder import load_report
from perf_recipes.accept.plan_file import AcceptancePlan, load_plan, save_plan
from perf_recipes.accept.preview import preview
from perf_recipes.accept.running import cancel, run, status
from perf_recipes.accept.suites import make_plan

__all__ = [
    "AcceptancePlan",
    "Cluster",
    "cancel",
    "find_cluster",
    "load_plan",
    "load_report",
    "make_plan",
    "preview",
    "run",
    "save_plan",
    "status",
]
