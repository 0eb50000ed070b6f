"""Is a run's figure good, and is it real? Reports on run folders and Megatron logs, without torch."""

from perf_recipes.callable_package import calls
from perf_recipes.report.inputs import Job
from perf_recipes.report.page import to_html
from perf_recipes.report.profiles.breakdown import Profile, read_profile
from perf_recipes.report.reporting import Report, report
from perf_recipes.report.text import to_text

__all__ = ["Job", "Profile", "Report", "read_profile", "report", "to_html", "to_text"]

calls(__name__, report)
