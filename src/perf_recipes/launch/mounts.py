"""Folders that a container is given."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from perf_recipes.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Mount:
    """`source` is a path on the node or, if it does not begin with a slash, a Kubernetes volume claim or
    `configmap/NAME`.
    """

    source: str
    target: str
    read_only: bool = False

    @property
    def is_claim(self) -> bool:
        return not self.source.startswith("/")


def parse_mounts(entries: Iterable[str]) -> list[Mount]:
    """Read `PATH` and `SRC:DST[:ro]`, singly or joined by commas. A later mount replaces one at the same place."""
    mounts = {}
    for text in (part for entry in entries for part in entry.split(",")):
        parts = text.split(":")
        mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
        if len(parts) > 2 or not parts[0] or not parts[-1].startswith("/"):
            raise ConfigError(
                f"--mount {text!r} is not SRC:DST or SRC:DST:ro. DST must be an absolute path, with no comma or colon.",
                ["--mount"],
            )
        target = posixpath.normpath(parts[-1])
        mounts[target] = Mount(parts[0], target, mode == "ro")
    return list(mounts.values())


def holder(path: str, mounts: Iterable[Mount]) -> Mount | None:
    """The mount that a path in the container lies on."""
    inside = [mount for mount in mounts if PurePosixPath(posixpath.normpath(path)).is_relative_to(mount.target)]
    return max(inside, key=lambda mount: len(mount.target), default=None)
