"""What a config needs and a machine lacks, found before torch loads and so before any collective."""

import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perf_recipes.checks import Problem
from perf_recipes.config import ConfigContainer
from perf_recipes.resolve import needs
from perf_recipes.runtime import machine

_DEEP_EP_CLASSES = {needs.DEEP_EP: "Buffer", needs.DEEP_EP_2: "ElasticBuffer", needs.HYBRID_EP: "HybridEPBuffer"}
_UNVERSIONED = "present"


@dataclass(frozen=True, slots=True)
class Software:
    """A machine as the NVIDIA backend sees it.

    Attributes:
        versions: The version of each library of `needs.LIBRARIES` that is there.
        capability: The GPU's compute capability, or `None` if there is no GPU.
    """

    versions: dict[str, str]
    capability: tuple[int, int] | None

    @classmethod
    def here(cls) -> "Software":
        """This machine's. Nothing is imported."""
        versions = {name: version for name in needs.LIBRARIES if (version := machine.version_of(name))}
        if nccl := _nccl_version():
            versions[needs.NCCL] = nccl
        versions |= {name: _UNVERSIONED for name, module in needs.MODULES.items() if machine.installed(module)}
        if needs.APEX in versions:
            versions[needs.APEX] = machine.version_of("apex") or _UNVERSIONED
        if (deep_ep := importlib.util.find_spec("deep_ep")) and deep_ep.origin:
            exports = Path(deep_ep.origin).read_text(encoding="utf-8", errors="replace")
            present = [name for name, export in _DEEP_EP_CLASSES.items() if re.search(rf"\b{export}\b", exports)]
            versions |= dict.fromkeys(present, machine.version_of("deep_ep") or _UNVERSIONED)
        gpu = machine.first_gpu()
        return cls(versions, gpu.capability if gpu else None)

    @classmethod
    def complete(cls, engine: str, capability: tuple[int, int]) -> "Software":
        """A container that has every library, with this version of Transformer Engine."""
        return cls(dict.fromkeys(needs.LIBRARIES, _UNVERSIONED) | {needs.ENGINE: engine}, capability)


def _nccl_version() -> str | None:
    """From torch's wheel of it, or from the variable that NVIDIA's images set. Loading it here could load another."""
    wheel = machine.version_of("nvidia-nccl-cu13") or machine.version_of("nvidia-nccl-cu12")
    return wheel or os.environ.get("NCCL_VERSION")


def missing(cfg: ConfigContainer, software: Software) -> list[Problem]:
    """One problem for each feature that cannot run, with all that it lacks and a way to do without it."""
    problems = []
    if software.capability is None and cfg.target.backend != "portable":
        message = "The NVIDIA backend needs a CUDA GPU, and none is visible. Use --backend portable or --proxy local."
        problems.append(Problem(("target.backend",), message))
    for need, sentence in unmet(cfg, software):
        problems.append(Problem((need.key,), f"{sentence} To turn the feature off, add: {need.without}"))
    return problems


def unmet(cfg: ConfigContainer, software: Software) -> Iterator[tuple[needs.Need, str]]:
    """Each feature that cannot run, and a sentence with all that it lacks."""
    for need in needs.muon(cfg) if cfg.target.backend == "portable" else needs.needs(cfg):
        if lacks := list(_lacks(need, software)):
            yield need, f"{need.feature} needs {' and '.join(lacks)}."


def _lacks(need: needs.Need, software: Software) -> Iterator[str]:
    if software.capability and software.capability < need.capability:
        generation, (major, minor) = needs.GENERATIONS[need.capability], software.capability
        yield f"a GPU of the {generation} generation or later (this one has compute capability {major}.{minor})"
    for library, least in need.libraries.items():
        wanted, found = f"{library} {least} or newer" if least else library, software.versions.get(library)
        if found is None:
            if library != needs.NCCL:  # torch always has one, and Transformer Engine checks its version on first use
                yield f"{wanted} (not installed)"
        elif found != _UNVERSIONED and machine.release(found) < machine.release(least):
            yield f"{wanted} (found {found})"
