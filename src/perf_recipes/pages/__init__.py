"""What the HTML pages share. Each is one file, with no script and nothing to fetch."""

from perf_recipes.pages.files import check_destination, check_plotting, write_page
from perf_recipes.pages.markup import bullets, figure, head, table, tag

__all__ = ["bullets", "check_destination", "check_plotting", "figure", "head", "table", "tag", "write_page"]
