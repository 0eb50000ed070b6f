"""What differs from one cluster to the next. Each setting is a flag, a key of a site file and a field of `Site`."""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field)

import argparse
import dataclasses
import difflib
import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perf_recipes.config.racks import Racks
from perf_recipes.errors import ConfigError
from perf_recipes.thresholds import parse_thresholds

FORMAT_VERSION = 1
SITE_VARIABLE = "PERF_RECIPES_SITE"
SLURM, WORKLOADRUN, TRAINJOB = "slurm", "workloadrun", "trainjob"
API_GROUPS = ("nvcre.nvidia.com", "cre.nvidia.com")
"""Those of a WorkloadRun, the default first."""
_KUBERNETES = (WORKLOADRUN, TRAINJOB)
_ALL = (SLURM, *_KUBERNETES)


def _setting(flags: str, metavar: str, text: str, launchers: tuple[str, ...] = _ALL, kind: type = str) -> Any:
    about = {"flags": flags.split(), "metavar": metavar, "help": text, "launchers": launchers, "kind": kind}
    return field(default=None, metadata=about) if kind is str else field(default_factory=kind, metadata=about)


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    """Where and how a job runs. Values are text, as on a command line; `perf-recipes launch --help` explains each."""

    name: str | None = _setting("--name", "NAME", "the job's name (default: from the recipe)")
    time: str | None = _setting(
        "-t --time --time_limit", "TIME", "the time limit, such as 4h (default: from the recipe)"
    )
    image: str | None = _setting("-i --image --container_image", "IMAGE", "the container image (default: a NeMo image)")
    mounts: list[str] = _setting(
        "--mount -cm", "SRC:DST[:ro]", "a host path or, on Kubernetes, a volume claim's name", kind=list
    )
    env: dict[str, str] = _setting("-E --env", "NAME=VALUE", "an environment variable for the job", kind=dict)
    secrets: list[str] = _setting(
        "--secret",
        "NAME[=SECRET:KEY]",
        "an environment variable from a Kubernetes secret, or on Slurm from your shell",
        kind=list,
    )
    package: str | None = _setting(
        "--package",
        "SOURCE",
        "where the job gets perf-recipes: a wheel, a checkout, a git+https URL, or 'installed' (default: this "
        "installation)",
    )
    clone: str | None = _setting(
        "--clone", "URL", "a git repository to clone; the job runs its scripts/performance/run_script.py"
    )
    branch: str | None = _setting("--branch", "BRANCH", "the branch or tag to clone")
    python: str | None = _setting("--python", "PATH", "the job's Python (default: the image's, or else this one)")
    save_time: str | None = _setting(
        "--save-time", "TIME", "time reserved before the job ends for one step and a checkpoint save (default: 10m)"
    )

    account: str | None = _setting("-a --account", "ACCOUNT", "the account to charge", (SLURM,))
    partition: str | None = _setting("-p --partition", "PARTITION", "the partition", (SLURM,))
    segment: str | None = _setting(
        "--segment", "N", "Slurm's --segment: nodes to keep in one NVLink domain; 0 omits it", (SLURM,)
    )
    sbatch: list[str] = _setting("--sbatch", "OPTION", "another #SBATCH option, such as qos=high", (SLURM,), list)
    srun: list[str] = _setting("--srun", "OPTION", "another srun option, such as mpi=pmix", (SLURM,), list)
    no_container: bool = _setting("--no-container", "", "run directly on the nodes, without pyxis", (SLURM,), bool)
    no_gres: bool = _setting("--no-gres", "", "do not request GPUs, for a Slurm without GPU GRES", (SLURM,), bool)

    namespace: str | None = _setting(
        "-n --namespace", "NAMESPACE", "the namespace (default: kubectl's current one)", _KUBERNETES
    )
    pull_secrets: list[str] = _setting("--pull-secret", "SECRET", "an image pull secret", _KUBERNETES, list)
    scheduler: str | None = _setting("--scheduler", "NAME", "a gang scheduler, such as kai-scheduler", _KUBERNETES)
    queue: str | None = _setting("--queue", "QUEUE", "the gang scheduler's queue; implies kai-scheduler", _KUBERNETES)
    node_selector: dict[str, str] = _setting(
        "--node-selector", "LABEL=VALUE", "run only on these nodes", _KUBERNETES, dict
    )
    nodes: list[str] = _setting("--node", "NAME", "run only on these nodes", _KUBERNETES, list)
    tolerations: list[str] = _setting("--toleration", "KEY[=VALUE][:EFFECT]", "a taint to tolerate", _KUBERNETES, list)
    requests: dict[str, str] = _setting(
        "--request", "RESOURCE=AMOUNT", "a pod resource request, such as memory=500Gi", _KUBERNETES, dict
    )
    limits: dict[str, str] = _setting(
        "--limit", "RESOURCE=AMOUNT", "a pod resource limit, such as cpu=128", _KUBERNETES, dict
    )

    api_group: str | None = _setting(
        "--api-group", "GROUP", "nvcre.nvidia.com (the default) or the older cre.nvidia.com", (WORKLOADRUN,)
    )
    thresholds: dict[str, str] = _setting(
        "--threshold", "TEST", "a pass criterion, such as 'avgTFLOPsPerGPU>=500'", (WORKLOADRUN,), dict
    )
    labels: dict[str, str] = _setting(
        "--label", "KEY=VALUE", "a label for the TrainJob and its pods", (TRAINJOB,), dict
    )
    annotations: dict[str, str] = _setting("--annotation", "KEY=VALUE", "an annotation for the pods", _KUBERNETES, dict)
    restarts: str | None = _setting(
        "--restarts", "N", "restarts after a failure (default: 3 if the run saves checkpoints, else 0)", _KUBERNETES
    )

    cloud: str | None = _setting(
        "--cloud --csp", "NAME", "aws, gcp, azure, oci or infiniband: configures NCCL and the job for that network"
    )
    gpu: str | None = _setting(
        "--cluster-gpu", "GPU", "the cluster's GPU type, such as gb300, or cpu; used by `accept`"
    )
    cluster_nodes: str | None = _setting(
        "--cluster-nodes", "N", "GPU nodes in the cluster (default: the fewest full racks that fit the job)"
    )
    rack_nodes: str | None = _setting("--rack-nodes", "N", "nodes per NVLink domain (default: a full rack)")
    arch: str | None = _setting(
        "--arch", "ARCH", "the nodes' CPU architecture, x86_64 or aarch64 (default: inferred from the GPU type)"
    )
    source: str | None = _setting(
        "--source", "FILE", "a shell file that each node sources; the path is the one inside the job"
    )
    setup: list[str] = _setting("--setup", "COMMAND", "a shell command that each node runs first", kind=list)
    stage: str | None = _setting(
        "--stage", "DIR", "shared directory where the job's software is staged (default on Slurm: .perf-recipes)"
    )
    log_dir: str | None = _setting("-l --log-dir --log_dir", "DIR", "where run directories and Slurm's logs go")
    offline: bool = _setting("--offline", "", "read Hugging Face files from the local cache only", kind=bool)
    nsys: list[str] = _setting("--nsys", "OPTION", "with -en, an option of nsys, such as trace=cuda", kind=list)
    vboost: bool = _setting(
        "--vboost", "", "shift GPU power to the tensor cores (nvidia-smi boost-slider); requires sudo", (SLURM,), bool
    )
    gpu_clock: str | None = _setting(
        "-lgc --gpu-clock --lock_gpu_freq", "MHZ", "lock the GPU clock; requires sudo", (SLURM,)
    )
    memory_clock: str | None = _setting(
        "-lmc --memory-clock --peak_mem_clk", "MHZ", "lock the GPU memory clock; requires sudo", (SLURM,)
    )
    runtime_class: str | None = _setting("--runtime-class", "NAME", "the pods' RuntimeClass", _KUBERNETES)
    topology: str | None = _setting("--topology", "NAME", "KAI Scheduler's Topology of the racks", (TRAINJOB,))


SETTINGS: dict[str, Mapping[str, Any]] = {setting.name: setting.metadata for setting in dataclasses.fields(Site)}
"""For each field: its `flags`, the `launchers` that read it, and its `kind`."""


def flag_of(name: str) -> str:
    """The flag by which messages name a setting."""
    return str(next(flag for flag in SETTINGS[name]["flags"] if flag.startswith("--")))


def add_site_flags(parser: argparse.ArgumentParser, names: Collection[str] = SETTINGS) -> None:
    """Add `--site`, and the flags of these settings. `site_from` reads them."""
    add = parser.add_argument_group(
        "site settings", "A flag overrides the site file; a repeatable flag adds to the file's list."
    ).add_argument
    add("--site", metavar="FILE", help=f"a YAML file of these settings (default: ${SITE_VARIABLE})")
    for name in names:
        about = SETTINGS[name]
        text = about["help"] + ("" if about["launchers"] == _ALL else f" [{', '.join(about['launchers'])}]")
        if about["kind"] is bool:
            add(*about["flags"], dest=f"site_{name}", action="store_true", default=None, help=text)
        else:
            action = "store" if about["kind"] is str else "append"
            add(*about["flags"], dest=f"site_{name}", action=action, metavar=about["metavar"], help=text)


def typed_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags."""
    return {name: value for name in SETTINGS if (value := getattr(args, f"site_{name}", None)) is not None}


def site_from(args: argparse.Namespace) -> Site:
    """The site file's settings, under those of the flags."""
    path = args.site or os.environ.get(SITE_VARIABLE)
    site, changes = load_site(path) if path else Site(), {}
    for name, typed in typed_settings(args).items():
        value, old = _of_kind(name, typed, flag_of(name)), getattr(site, name)
        changes[name] = old + value if isinstance(old, list) else old | value if isinstance(old, dict) else value
    return dataclasses.replace(site, **changes)


def load_site(path: str | os.PathLike[str]) -> Site:
    """Read a site file. Every value is taken as text, so `n`, `010` and `1:30:00` need no quotes."""
    document = _read(Path(path))
    if (version := document.pop("version", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ConfigError(
            f"{path} has format version {version}, but this perf-recipes reads version {FORMAT_VERSION}. Upgrade "
            "perf-recipes."
        )
    values = {}
    for key, value in document.items():
        if (name := key.replace("-", "_")) not in SETTINGS:
            nearest = difflib.get_close_matches(name, SETTINGS, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The settings are {', '.join(SETTINGS)}."
            raise ConfigError(f"{path}: unknown setting {key}. {hint}", [key])
        if value not in ("", "null", "~"):
            values[name] = _of_kind(name, value, f"{path}: {key}")
    return Site(**values)


def racks_of(site: Site) -> Racks:
    """What the site says of its size."""
    given = {"--cluster-nodes": site.cluster_nodes, "--rack-nodes": site.rack_nodes}
    counts = {flag: None if text is None else whole_number(text, flag) for flag, text in given.items()}
    if empty := [flag for flag, count in counts.items() if count == 0]:
        raise ConfigError(f"{empty[0]} must be 1 or more.", empty)
    return Racks(*counts.values())


def whole_number(text: str, flag: str) -> int:
    """A setting that counts something."""
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ConfigError(f"{flag} must be a whole number, not {text!r}.", [flag])
    return int(text)


def _read(path: Path) -> dict[str, Any]:
    from perf_recipes.files import yaml_files

    try:
        document = yaml_files.read(path, typed=False) or {}
    except ConfigError as error:
        raise ConfigError(str(error).replace("Cannot read", "Cannot read the site file"), ["--site"]) from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} contains no settings. Write one on each line, as in `partition: batch`.", ["--site"])
    names = [key.replace("-", "_") for key in document]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"{path} sets {twice[0]} more than once, in two spellings. Keep one.", ["--site"])
    return document


def _of_kind(name: str, value: object, where: str) -> Any:
    kind, form = SETTINGS[name]["kind"], SETTINGS[name]["metavar"]
    if kind is bool:
        if (word := str(value).lower()) in ("true", "yes", "false", "no"):
            return word in ("true", "yes")
        raise ConfigError(f"{where} must be true or false.", [name])
    if kind is str:
        if isinstance(value, str) and value:
            return value
        raise ConfigError(f"{where} takes one {form}.", [name])
    if kind is dict and isinstance(value, dict) and all(isinstance(item, str) for item in value.values()):
        return value
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list) and all(isinstance(item, str) for item in items):
        if name == "thresholds":
            return parse_thresholds(items)
        if kind is list:
            return items
        if all("=" in item for item in items):
            return _entries(items, where, repeats=where.startswith("--"))
    raise ConfigError(f"{where} takes entries of the form {form}.", [name])


def _entries(items: list[str], where: str, *, repeats: bool) -> dict[str, str]:
    """On a command line, the later of two wins."""
    pairs = [item.partition("=")[::2] for item in items]
    if not repeats and (twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]):
        raise ConfigError(f"{where} sets {twice[0]} more than once. Keep one.", ["--site"])
    return dict(pairs)
