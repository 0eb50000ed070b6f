"""Will it fit, how fast will it go, and what is the best layout? Predictions from shapes alone, without torch."""

from perf_recipes.callable_package import calls
from perf_recipes.plan.calibration import Calibration, calibrate
from perf_recipes.plan.measuring import measure
from perf_recipes.plan.page import to_html
from perf_recipes.plan.prediction import Plan, plan
from perf_recipes.plan.ranking import Candidate, tune
from perf_recipes.plan.text import to_text

__all__ = ["Calibration", "Candidate", "Plan", "calibrate", "measure", "plan", "to_html", "to_text", "tune"]

calls(__name__, plan)
