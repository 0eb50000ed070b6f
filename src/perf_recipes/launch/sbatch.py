"""The parts of any Slurm script: its `#SBATCH` lines, and pyxis's options for `srun`."""

import re
import subprocess
from collections.abc import Iterable, Mapping

from perf_recipes.errors import ConfigError
from perf_recipes.launch import durations, staging
from perf_recipes.launch.mounts import Mount
from perf_recipes.launch.shell import quote
from perf_recipes.launch.site import Site, whole_number

NOT_IN_MOUNTS = re.compile(r"[\s,:\\]")
"""What separates the fields of `--container-mounts`, or those of the fstab that enroot makes of it."""
_SEGMENTS_SINCE = (24, 5)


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
    """The first lines of a script for whole nodes. The site's `sbatch` wins over the arguments.

    Slurm fails a job without a word if its log's folder is missing, so by default that is the folder of submission.
    """
    if not re.fullmatch(r"[^/%\\]+", name):
        raise ConfigError(f"--name {name!r} is also the log file's name, so it cannot contain /, % or \\.", ["--name"])
    if segment and nodes % segment:
        raise ConfigError(
            f"--segment {segment} does not divide the job's {nodes} nodes. Use a divisor of {nodes}.", ["--segment"]
        )
    shape = {"nodes": nodes, "ntasks-per-node": tasks_per_node, "time": durations.for_slurm(seconds)}
    wanted = {"job-name": name, "account": site.account, "partition": site.partition, **shape}
    wanted |= {"gpus-per-node": None if site.no_gres else gpus_per_node, "segment": segment}
    options: dict[str, str | None] = {key: str(value) for key, value in wanted.items() if value}
    options |= {"exclusive": None, "mem": "0", "output": log_pattern(site), **(more or {})}
    added = dict(long_option(text, "--sbatch") for text in site.sbatch)
    if clash := added.keys() & {*shape, "ntasks"}:
        raise ConfigError(
            f"--sbatch cannot set {min(clash)}, which the launcher sets from -ng, -gn and --time. Use those flags "
            "instead.",
            ["--sbatch"],
        )
    for ours, rivals in (("gpus-per-node", {"gres", "gpus"}), ("mem", {"mem-per-cpu", "mem-per-gpu"})):
        if added.keys() & rivals:
            options.pop(ours, None)
    return ["#!/bin/bash", *(_directive(key, value) for key, value in (options | added).items())]


def log_pattern(site: Site) -> str:
    """The job's log, with Slurm's `%x` for its name and `%j` for its number."""
    if "\\" in (site.log_dir or ""):
        raise ConfigError(
            "--log-dir contains a backslash, which Slurm does not support in log paths. Choose another directory.",
            ["--log-dir"],
        )
    return (f"{site.log_dir.replace('%', '%%').rstrip('/')}/" if site.log_dir else "") + "%x-%j.log"


def segment_of(site: Site, best: int | None) -> int | None:
    """The site's `--segment`, or else `best` unless this Slurm is too old or the nodes are named."""
    named = any(long_option(text, "--sbatch")[0] in ("nodelist", "nodefile") for text in site.sbatch)
    segment = (None if named else best) if site.segment is None else whole_number(site.segment, "--segment")
    if not segment or (version := slurm_version()) is None or version >= _SEGMENTS_SINCE:
        return segment
    if site.segment is None:
        return None
    raise ConfigError(
        f"--segment needs Slurm 24.05 or newer, but this is {version[0]}.{version[1]:02}. Remove --segment.",
        ["--segment"],
    )


def slurm_version() -> tuple[int, int] | None:
    """That of the Slurm on this machine; `None` on a laptop."""
    try:
        done = subprocess.run(["sbatch", "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(rb"slurm\S* (\d+)\.(\d+)", done.stdout)
    return (int(found[1]), int(found[2])) if found else None


def long_option(text: str, flag: str) -> tuple[str, str | None]:
    """The name and value of `qos=high`, `--qos=high` or `contiguous`."""
    if not (found := re.fullmatch(r"(?:--)?([a-z][a-z0-9-]+)(?:=(.*))?", text, re.DOTALL)):
        raise ConfigError(f"{flag} {text!r} is not a long option. Write it like qos=high.", [flag])
    return found[1], found[2]


def option_word(key: str, value: str | None) -> str:
    """What `long_option` read, as a shell word."""
    return quote(f"--{key}" if value is None else f"--{key}={value}")


def container_options(mounts: Iterable[Mount], variables: Iterable[str] = ()) -> list[str]:
    """pyxis's options for `$image`, quoted. `variables` are those whose exported value must beat the image's own."""
    options = ["--no-container-mount-home", "--container-writable"]
    if entries := [mount_entry(mount) for mount in mounts]:
        options.append(f"--container-mounts={','.join(entries)}")
    if names := ",".join(variables):
        options.append(f"--container-env={names}")
    return ['--container-image="$image"', *map(quote, options)]


def stage_folder(site: Site) -> str:
    """As a shell word that is a full path."""
    folder = site.stage or staging.DEFAULT_FOLDER
    return quote(folder) if folder.startswith("/") else f'"$PWD"/{quote(folder)}'


def image_lines(image: str, site: Site, arch: str) -> list[str]:
    """Lines that set `$image` to a file. Given a registry's name, every node would import it for every step."""
    if (uri := registry_name(image)) is None:
        return [f"image={quote(image if '/' in image else f'./{image}')}"]  # pyxis knows a file by its path
    return [
        f"image={stage_folder(site)}/{staging.image_file(uri, arch)}",
        'if [ ! -s "$image" ]; then',
        '  mkdir -p "${image%/*}" || exit',
        f"  srun --nodes=1 --ntasks=1 {quote(f'--container-image={uri}')} \\",
        '    --container-save="$image.$SLURM_JOB_ID" bash -c : >&2 || exit',
        f'  mv "$image.$SLURM_JOB_ID" "$image" || image={quote(uri)}',
        "fi",
    ]


def registry_name(image: str) -> str | None:
    """Enroot's, which has a # between a registry and a path; `None` for a file."""
    if image.startswith(("/", ".")) or image.endswith((".sqsh", ".squashfs")):
        return None
    registry, slash, path = (image := image.removeprefix("docker://")).partition("/")
    has_registry = "#" not in image and slash and re.search(r"[.:]|^localhost$", registry)
    return f"{registry}#{path}" if has_registry else image


def _directive(key: str, value: str | None) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    if value is None:
        return f"#SBATCH --{key}"
    if not value.isprintable():
        raise ConfigError(f"An #SBATCH line cannot contain {value!r}. Remove its control characters.", [f"--{key}"])
    if not re.fullmatch(r"[\w%@:,./+=-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{key}={value}"


def mount_entry(mount: Mount) -> str:
    """One entry of `--container-mounts`."""
    if mount.is_claim or NOT_IN_MOUNTS.search(mount.source + mount.target):
        raise ConfigError(
            f"pyxis cannot mount {mount.source!r} at {mount.target!r}. Use absolute paths with no spaces or "
            "backslashes; for example, mount a parent directory.",
            ["--mount"],
        )
    return f"{mount.source}:{mount.target}{':ro' * mount.read_only}"
