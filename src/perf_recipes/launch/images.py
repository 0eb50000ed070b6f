"""Container images whose libraries are known, from the release notes of NVIDIA's Megatron-Bridge."""

import re
from dataclasses import replace

from perf_recipes.checks import Problem, needs
from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing

_NEMO = "nvcr.io/nvidia/nemo"
_ENGINE = {"26.02": "2.12", "26.04": "2.14", "26.06": "2.16"}
"""Transformer Engine's version in each NeMo release."""
_NEWEST = "26.08"  # released, with versions that are not known here


def choose_image(cfg: ConfigContainer, typed: str | None) -> tuple[str, list[Problem]]:
    """The image, and what it lacks. The default is the newest known one, unless the recipe needs something newer."""
    known = max(_ENGINE)
    if typed is None and (lacks := _lacks(cfg, known)):
        message = (
            f"The image is {_NEMO}:{_NEWEST}, whose library versions are not known here; the job checks them as it "
            f"starts. {' '.join(problem.message for problem in lacks)}"
        )
        return f"{_NEMO}:{_NEWEST}", [Problem(("--image",), message, is_warning=True)]
    if typed is None:
        return f"{_NEMO}:{known}", []
    found = re.search(r"(?:^|[/#+])nvidia[/+]nemo[:+](\d\d\.\d\d)", typed)  # a mirror's, or enroot's file name
    if not found or cfg.target.backend == "portable":
        return typed, []
    if found[1] < min(_ENGINE):
        message = f"NeMo {found[1]} is too old for the NVIDIA backend. Give --image {_NEMO}:{known}."
        return typed, [Problem(("--image",), message)]
    return typed, _lacks(cfg, found[1]) if found[1] in _ENGINE else []


def _lacks(cfg: ConfigContainer, release: str) -> list[Problem]:
    if cfg.target.backend == "portable":
        return []
    software = Software.complete(_ENGINE[release], needs.BLACKWELL)  # `check` has judged the GPU
    found = [replace(problem, message=f"NeMo {release}: {problem.message}") for problem in missing(cfg, software)]
    for need in needs.needs(cfg):
        if release == "26.02" and needs.DEEP_EP in need.libraries:
            message = f"NeMo 26.02's release notes call DeepEP unsupported. To do without it, add: {need.without}"
            found.append(Problem((need.key,), message, is_warning=True))
    return found
