"""The parts of any Slurm script: its `#SBATCH` lines, and pyxis's options for `srun`."""

import re
from collections.abc import Iterable, Mapping

from perf_recipes.errors import ConfigError
from perf_recipes.launch import durations
from perf_recipes.launch.mounts import Mount
from perf_recipes.launch.site import Site, whole_number

NOT_IN_MOUNTS = re.compile(r"[\s,:\\]")
"""What separates the fields of `--container-mounts`, or those of the fstab that enroot makes of it."""


def header(
    site: Site,
    *,
    name: str,
    nodes: int,
    tasks_per_node: int,
    gpus_per_node: int,
    seconds: int,
    segment: int | None = None,
    more: Mapping[str, str | None] | None = None,
) -> list[str]:
    """The first lines of a script for whole nodes. The site's `segment` and `sbatch` win over the arguments.

    The log goes to the folder of submission, because Slurm fails a job without a word if its log's folder is missing.
    """
    if not re.fullmatch(r"[^/%\\]+", name):
        raise ConfigError(f"--name {name!r} names the log file too, so it cannot hold /, % or \\.", ["--name"])
    if site.segment is not None:
        segment = whole_number(site.segment, "--segment")
    if segment and nodes % segment:
        raise ConfigError(f"--segment {segment} does not divide the job's {nodes} nodes. Change it.", ["--segment"])
    shape = {"nodes": nodes, "ntasks-per-node": tasks_per_node, "time": durations.for_slurm(seconds)}
    wanted = {"job-name": name, "account": site.account, "partition": site.partition, **shape}
    wanted |= {"gpus-per-node": None if site.no_gres else gpus_per_node, "segment": segment}
    options: dict[str, str | None] = {key: str(value) for key, value in wanted.items() if value}
    options |= {"exclusive": None, "mem": "0", "output": "%x-%j.log", **(more or {})}
    added = dict(long_option(text, "--sbatch") for text in site.sbatch)
    if clash := added.keys() & {*shape, "ntasks"}:
        raise ConfigError(f"--sbatch cannot set {min(clash)}, which follows from the job. See --help.", ["--sbatch"])
    for ours, rivals in (("gpus-per-node", {"gres", "gpus"}), ("mem", {"mem-per-cpu", "mem-per-gpu"})):
        if added.keys() & rivals:
            options.pop(ours, None)
    return ["#!/bin/bash", *(_directive(key, value) for key, value in (options | added).items())]


def long_option(text: str, flag: str) -> tuple[str, str | None]:
    """The name and value of `qos=high`, `--qos=high` or `contiguous`."""
    if not (found := re.fullmatch(r"(?:--)?([a-z][a-z0-9-]+)(?:=(.*))?", text, re.DOTALL)):
        raise ConfigError(f"{flag} {text!r} is not a long option. Write it like qos=high.", [flag])
    return found[1], found[2]


def container_options(image: str, mounts: Iterable[Mount], variables: Iterable[str] = ()) -> list[str]:
    """pyxis's options, unquoted. `variables` are those whose exported value must beat the image's own."""
    options = [f"--container-image={_enroot_uri(image)}", "--no-container-mount-home", "--container-writable"]
    if entries := [mount_entry(mount) for mount in mounts]:
        options.append(f"--container-mounts={','.join(entries)}")
    if names := ",".join(variables):
        options.append(f"--container-env={names}")
    return options


def _directive(key: str, value: str | None) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    if value is None:
        return f"#SBATCH --{key}"
    if not value.isprintable():
        raise ConfigError(f"An #SBATCH line cannot hold {value!r}. Remove its control characters.", [f"--{key}"])
    if not re.fullmatch(r"[\w%@:,./+=-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{key}={value}"


def _enroot_uri(image: str) -> str:
    """Enroot has a # between a registry and a path."""
    registry, slash, path = image.partition("/")
    if "#" in image or image.startswith(("/", ".")) or image.endswith((".sqsh", ".squashfs")):
        return image
    return f"{registry}#{path}" if slash and re.search(r"[.:]|^localhost$", registry) else image


def mount_entry(mount: Mount) -> str:
    """One entry of `--container-mounts`."""
    if mount.is_claim or NOT_IN_MOUNTS.search(mount.source + mount.target):
        raise ConfigError(
            f"pyxis cannot mount {mount.source!r} at {mount.target!r}. Give full paths with no space or backslash, "
            "such as that of a folder above it.",
            ["--mount"],
        )
    return f"{mount.source}:{mount.target}{':ro' * mount.read_only}"
