"""Will it fit, how fast will it go, and what is the best layout? Predictions from shapes alone, without torch."""

from perf_recipes.callable_package import calls
from perf_recipes.plan.calibration import Calibration, calibrate
from perf_recipes.plan.measuring import measure
from perf_recipes.plan.page import to_html
from perf_recipes.plan.prediction import Plan, plan
from perf_recipes.plan.ranking import Candidate, tune
from perf_recipes.plan.text import to_text
from perf_recipes.plan.trials.job import tuning_job
from perf_recipes.plan.trials.record import Tuning, load_tuning
from perf_recipes.plan.trials.session import tune_here

__all__ = [
    "Calibration",
    "Candidate",
    "Plan",
    "Tuning",
    "calibrate",
    "load_tuning",
    "measure",
    "plan",
    "to_html",
    "to_text",
    "tune",
    "tune_here",
    "tuning_job",
]

calls(__name__, plan)
