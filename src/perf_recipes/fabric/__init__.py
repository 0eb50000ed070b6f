"""Validating a cluster's fabric: its nodes, the jobs that test it, and their logs. Only `fabric.bench` loads torch."""

from perf_recipes.fabric.checking import FabricReport, check_logs
from perf_recipes.fabric.manifests import imex_manifest, mpijob_manifest
from perf_recipes.fabric.nodes import NodeReport, check_nodes
from perf_recipes.fabric.slurm import slurm_script
from perf_recipes.fabric.sweep import Sweep

__all__ = [
    "FabricReport",
    "NodeReport",
    "Sweep",
    "check_logs",
    "check_nodes",
    "imex_manifest",
    "mpijob_manifest",
    "slurm_script",
]
