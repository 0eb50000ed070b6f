"""A recipe in the user's own file, under a command line.

Its assignments count as typed, so what it inherited follows them. But it is a recipe too, and the command line is laid
over it: `--proxy` shrinks the sizes that it assigns, and `-ng` scales its batch. So an assignment gives way where it is
the command line that moves it, and nowhere else.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from perf_recipes.config import ConfigContainer
from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.errors import ConfigError
from perf_recipes.resolve.resolution import IN_CODE, Adaptation, Resolution

Follow = Callable[[Resolution], Resolution]


@dataclass(frozen=True, slots=True)
class FileRecipe:
    """The file's config as a recipe of its own.

    Attributes:
        followers: What its assignments change.
        config: Its values, with those changes.
        unmoved: What resolving gives for each assigned key if it is merely inherited, and nothing is typed.
    """

    followers: list[Adaptation]
    config: ConfigContainer
    unmoved: dict[str, object]

    def __deepcopy__(self, memo: object) -> Self:
        return self


def remember(resolution: Resolution, follow: Follow) -> None:
    """Before the command line is applied."""
    if not resolution.typed:
        return
    with contextlib.suppress(ConfigError):  # The command line may mend it, and `derive` raises it if not.
        usual = follow(Resolution(resolution.original.copy())).adapted
        changes = follow(copy.deepcopy(resolution)).adapted
        followers = [one for one in changes if one not in usual and not one.key.startswith(ENV_PREFIX)]
        config = resolution.config.copy()
        for change in followers:
            config.set(change.key, change.new)
        config._inherit_all(resolution.saved)
        alone = follow(Resolution(config.copy())).config
        resolution._file = FileRecipe(followers, config, {key: alone.get(key) for key in resolution.typed})


def give_way(resolution: Resolution, follow: Follow) -> None:
    """Before deriving: count as inherited the file's assignments that the command line moves."""
    if (file := resolution._file) is None:
        return
    assigned = [
        key
        for key in file.unmoved
        if resolution.typed.get(key) == IN_CODE and resolution.config.get(key) == file.config.get(key)
    ]
    trial = follow(_inheriting(copy.deepcopy(resolution), file, assigned)).config
    if moved := [key for key in assigned if trial.get(key) != file.unmoved[key]]:
        _inheriting(resolution, file, moved)


def _inheriting(resolution: Resolution, file: FileRecipe, keys: Iterable[str]) -> Resolution:
    resolution.original = file.config.copy()
    for change in file.followers:
        if change.key not in resolution._adapted:
            resolution.adapt(change.key, change.new, change.why)
    for key in keys:
        del resolution.typed[key]
    return resolution
