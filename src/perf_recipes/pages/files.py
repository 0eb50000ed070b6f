"""Writing a page, and finding out beforehand that it cannot be written."""

import importlib.util
from pathlib import Path

from perf_recipes.errors import ConfigError


def check_plotting() -> None:
    """Raise `ConfigError` unless a page can be made."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError(
            "The HTML report requires Matplotlib for its plots. Run pip install 'perf-recipes[html]'.", ["--html"]
        )


def check_destination(path: Path) -> None:
    """The same, for a page at `path`. `--html run.log` is an easy slip, and would lose the log."""
    check_plotting()
    if not path.parent.is_dir():
        raise ConfigError(
            f"The directory {path.parent} for --html does not exist. Create it, or choose another path.", ["--html"]
        )
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--html would overwrite {path}. Use an HTML file name, such as report.html.")


def write_page(path: Path, page: str) -> None:
    """Raises `ConfigError` if it cannot be written."""
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}. Choose another file.") from None
