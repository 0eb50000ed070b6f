"""What every reader of logs needs: clean lines in bounded memory, the launchers' prefixes, and a verdict."""

from perf_recipes.logs.lines import read_lines, source_name
from perf_recipes.logs.prefixes import Line, split_prefix
from perf_recipes.logs.verdict import Verdict

__all__ = ["Line", "Verdict", "read_lines", "source_name", "split_prefix"]
