"""Writing a file that another process may read at any moment."""

from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file whole."""
    new = path.with_name(f".{path.name}.new")
    new.write_text(text, encoding="utf-8")
    new.replace(path)
