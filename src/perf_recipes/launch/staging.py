"""Putting what a job needs on the shared folder before it is queued, so that its nodes need no route out."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perf_recipes.config.gpus import GpuName, is_rack
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.launch import images, package
from perf_recipes.launch.site import Site
from perf_recipes.runtime.preflight import MEGATRON

DEFAULT_FOLDER = ".perf-recipes"
FETCHED = "PERF_RECIPES_FETCHED"
"""The variable that tells a job where its clone and its --package already are."""
REQUIREMENTS = {
    "megatron-core": f"=={MEGATRON}",
    "emerging-optimizers": "==0.3.*",
    "absl-py": ">=1",
    "hydra-core": ">=1.3.2,<1.4",
    "omegaconf": ">=2.2,<2.4",
    "antlr4-python3-runtime": "==4.9.*",
    "nvidia-ml-py": ">=12",
    "xopen": ">=2.1",
    "backports.zstd": ">=1.0",
}
"""What a job imports, and an image with torch may lack."""
LIBRARIES = f"megatron-core-{MEGATRON}-{hashlib.sha256(repr(REQUIREMENTS).encode()).hexdigest()[:4]}"
"""Their folder's name, which `-PYTHON-ARCH` follows."""
PLATFORM = 'import sys, platform; print("%d.%d-" % sys.version_info[:2] + platform.machine())'
"""A program that prints `PYTHON-ARCH`."""

_HERE = f"{sys.version_info.major}.{sys.version_info.minor}-{platform.machine()}"
_PIP = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-input", "--retries=1", "--no-compile")


@dataclass(frozen=True, slots=True)
class Staging:
    """What a Slurm job looks for in the stage folder. It fetches whatever is absent by itself.

    Attributes:
        image: Enroot's name for an image that is in a registry.
        python: The job's interpreter, if this machine may be able to ask it for its version.
        libraries: Whether the job takes `REQUIREMENTS` from the folder.
        this_copy: Whether it takes this package from there.
        package: What pip is to install in its place.
        clone: A git command that lacks only its folder.
        git_variables: What pip needs for a private repository.
    """

    folder: str
    arch: str
    image: str | None = None
    python: str | None = None
    libraries: bool = False
    this_copy: bool = False
    package: str | None = None
    clone: Sequence[str] = ()
    git_variables: Mapping[str, str] = field(default_factory=dict)


def arch_of(site: Site, gpu: GpuName | None) -> str:
    """The nodes' processor. Every system whose NVLink spans a rack has NVIDIA's Arm processors."""
    if (arch := {"amd64": "x86_64", "arm64": "aarch64"}.get(site.arch or "", site.arch)) is None:
        if gpu is None:
            return platform.machine()
        return "aarch64" if is_rack(gpu) else "x86_64"
    if arch not in ("x86_64", "aarch64"):
        raise ConfigError(f"--arch must be x86_64 or aarch64, not {arch!r}.", ["--arch"])
    return arch


def image_file(image: str, arch: str) -> str:
    """The name of an imported image in the stage folder."""
    plain = re.sub(r"[^A-Za-z0-9._-]", "+", image)[-150:]
    return f"{plain}-{arch}.sqsh"


def stage(plan: Staging) -> tuple[dict[str, str], list[str]]:
    """Fill in what the folder lacks. The result is variables for the job, and a sentence for each thing that failed."""
    folder, failures, variables = Path(plan.folder).absolute(), [], {}

    @contextlib.contextmanager
    def trying(what: str) -> Iterator[None]:
        try:
            yield
        except (TrainingError, OSError) as error:
            failures.append(f"{what} could not be staged in {folder}: {error}")

    if plan.this_copy and not (copy := folder / package.config_map_name()).is_dir():
        with trying("perf-recipes"), _whole(copy) as new:
            shutil.copytree(package.FOLDER, new / "perf_recipes", ignore=shutil.ignore_patterns("__pycache__"))
    if plan.libraries and not (libraries := folder / f"{LIBRARIES}-{(nodes := _platform(plan))}").is_dir():
        with trying(f"Megatron-Core {MEGATRON} for Python {nodes}"), _whole(libraries) as new:
            _gather(new, nodes)
    if plan.package or plan.clone:  # A branch moves, so each job has its own.
        with trying("--clone or --package"), _whole(fetched := folder / f"fetched-{uuid.uuid4().hex[:12]}") as new:
            _fetch(plan, new)
            variables[FETCHED] = str(fetched)
    image = folder / image_file(plan.image or "", plan.arch)
    if plan.image and not image.exists() and shutil.which("enroot"):
        print(
            f"Importing {plan.image} into {image} (first use only). This may take many minutes.",
            file=sys.stderr,
            flush=True,
        )
        with trying("The image"), _whole(image) as new:
            _run(["enroot", "import", "--arch", plan.arch, "--output", str(new), f"docker://{plan.image}"])
    return variables, failures


@contextlib.contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """A place to make `path` in. It appears whole or not at all, so a job never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".staging-", ignore_cleanup_errors=True) as scratch:
        yield (new := Path(scratch, path.name))
        try:
            new.rename(path)
        except OSError:
            if not path.exists():  # or another launch was quicker
                raise


def _platform(plan: Staging) -> str:
    if plan.python:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run([plan.python, "-c", PLATFORM], capture_output=True, timeout=30, check=False)
            if found := re.fullmatch(rb"3\.\d+-\w+", done.stdout.strip()):
                return found[0].decode()
    return f"{images.PYTHON}-{plan.arch}"


def _gather(into: Path, nodes: str) -> None:
    """Copy what is installed here and would run there, and let pip fetch the rest."""
    python, _, arch = nodes.partition("-")
    names = [name for name in REQUIREMENTS if name != "backports.zstd" or int(python.partition(".")[2]) < 14]
    absent = [name + REQUIREMENTS[name] for name in names if not _copied(name, into, same_platform=nodes == _HERE)]
    tags = [f"--platform=manylinux{glibc}_{arch}" for glibc in ("2014", "_2_24", "_2_28")]
    other = [] if nodes == _HERE else [*tags, f"--python-version={python}", "--only-binary=:all:"]
    if absent:
        _run([*_PIP, f"--target={into}", *other, *absent])


def _copied(name: str, into: Path, *, same_platform: bool) -> bool:
    try:
        found = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    files = [file for file in found.files or () if ".." not in file.parts and file.suffix != ".pyc"]
    is_compiled, is_editable = (any(file.suffix == suffix for file in files) for suffix in (".so", ".pth"))
    other_version = name == "megatron-core" and found.version != MEGATRON
    if not files or is_editable or other_version or (is_compiled and not same_platform):
        return False
    for file in files:
        (into / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(str(file.locate()), into / file)
    return True


def _fetch(plan: Staging, into: Path) -> None:
    if plan.clone:
        _run([*plan.clone, str(into / "clone")])
    if plan.package:
        _run([*_PIP, f"--target={into / 'lib'}", "--", plan.package], plan.git_variables)


def _run(command: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
    env = {**os.environ, **(variables or {})}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, env=env, capture_output=True, errors="replace")
    if done.returncode:
        last = (done.stderr.strip().splitlines() or [f"{command[0]} ended with status {done.returncode}"])[-1]
        raise TrainingError(last.removeprefix("ERROR: ").rstrip("."))
