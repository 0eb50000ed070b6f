"""What `check`, `rehearse` and `tune` take from the site, so that they agree with `launch`."""

import argparse
from dataclasses import replace

from perf_recipes.checks import Findings
from perf_recipes.findings import findings_of
from perf_recipes.launch.images import image_problems, resolve_on_image
from perf_recipes.launch.site import Site, add_site_flags
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.launcher_flags import accept_launcher_flags, launcher_note

RACKS = ("cluster_nodes", "rack_nodes")


def add_arguments(parser: argparse.ArgumentParser, *settings: str) -> None:
    """The flags of these settings. A launcher's other flags are passed over, so that its line can be checked."""
    add_site_flags(parser, settings)
    accept_launcher_flags(parser)


def image_of(args: argparse.Namespace, site: Site) -> str | None:
    """The image that the job would run in, if the site names one."""
    return site.image if args.site_image or not site.no_container else None


def on_image(args: argparse.Namespace, site: Site) -> tuple[Resolution, Findings]:
    """The resolved command line, and what the site's image lacks for it, if the site names one."""
    image = image_of(args, site)
    resolution, problems = resolve_on_image(args, image)
    resolution.notes += launcher_note(args)
    problems += image_problems(resolution.config, image) if image else []
    problems = [replace(one, is_warning=one.is_warning or resolution.force) for one in problems]
    return resolution, findings_of(problems)
