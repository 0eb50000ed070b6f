"""Where the command line meets the recipe. Edit a copy of this file to change every run that goes through it."""

import argparse

from perf_recipes import ConfigContainer
from perf_recipes.resolve import Resolution, apply_flags, apply_overrides


def set_overrides(resolution: Resolution, args: argparse.Namespace) -> Resolution:
    """Apply the flags, the dotted overrides, and then your own changes."""
    apply_flags(resolution, args)
    apply_overrides(resolution, args.overrides)
    set_post_overrides(resolution.config, args)
    return resolution


def set_post_overrides(cfg: ConfigContainer, args: argparse.Namespace) -> ConfigContainer:
    """Your own changes, made in place, such as `cfg.train.train_iters = 20`.

    They count as typed: they are kept or refused, and inherited values follow them.
    """
    return cfg
