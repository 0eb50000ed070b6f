"""The runtime on the meta device. Training never imports this package, and importing it does not load torch."""

from perf_recipes.rehearsal.report import Failure, RankReport, Rehearsal
from perf_recipes.rehearsal.run import rehearse

__all__ = ["Failure", "RankReport", "Rehearsal", "rehearse"]
