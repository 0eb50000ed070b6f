"""NVIDIA's NeMo images, and what a config needs that one lacks."""

import argparse
import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from perf_recipes.checks import Problem
from perf_recipes.checks.risks import UNSAFE_KERNEL
from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.resolve import Resolution, needs, resolve
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing, unmet
from perf_recipes.runtime.machine import release

NEMO = "nvcr.io/nvidia/nemo"
PYTHON = "3.12"
"""That of every image below."""
_RUBIN_CUDA = "13.4"  # the first that knows sm_107
_FLAG = "--image"


@dataclass(frozen=True, slots=True)
class Image:
    """A version is `None` where no source gives it. Each is taken to have the libraries of NVIDIA's recipes.

    Attributes:
        engine: Transformer Engine's version.
        frontend: cuDNN's frontend's.
    """

    tag: str
    cuda: str
    engine: str
    frontend: str | None
    deep_ep: str | None
    nccl: str | None
    source: str

    def stated(self) -> dict[str, str | None]:
        """The versions that differ among images, beside Transformer Engine's, by library."""
        return {needs.CUDNN_FRONTEND: self.frontend, needs.NCCL: self.nccl, needs.DEEP_EP_2: self.deep_ep}

    def software(self) -> Software:
        """With every library that it is not known to lack. `check` judges the GPU."""
        software = Software.complete(self.engine, needs.BLACKWELL)
        software.versions.update({name: version for name, version in self.stated().items() if version})
        if self.deep_ep and release(self.deep_ep) < (2,):
            del software.versions[needs.DEEP_EP_2]
        return software


_NOTES = "Megatron-Bridge: docs/releases, and uv.lock at the release's tag"
IMAGES = (
    Image("26.02.00", "13.0", "2.12", "1.18", None, None, _NOTES),
    Image("26.04.00", "13.1", "2.14", "1.22.1", None, None, _NOTES),
    Image("26.06.00", "13.2", "2.16", "1.23", "1.2.1", None, _NOTES),
    Image("26.06.01", "13.2", "2.16", "1.24", "1.2.1", None, _NOTES),
    Image("26.08.00", "13.3", "2.17.1", "1.26", "1.2.1", None, "Megatron-Bridge: uv.lock and docker/ at v0.6.0"),
    Image("26.08.01", "13.3", "2.18", "1.26", "1.2.1", None, "Megatron-Bridge: pull requests 5979 and 6038"),
    Image("26.10.00", "13.4", "2.20.2", None, None, "2.31.2", "records of runs that third parties have published"),
)
"""Oldest first."""


def tag_of(image: str) -> str | None:
    """NeMo's tag, also in a mirror's name or in that of enroot's file."""
    found = re.search(r"(?:^|[/#+])nvidia[/+]nemo[:+](\d\d\.\d\d(?:\.\d\d)?)(?=$|@|[-.]\w*\.?sq)", image)
    return found[1] if found else None


def images_named(image: str) -> list[Image]:
    """Those that a name may stand for. A later patch release than any here counts as the last of its series."""
    tag = tag_of(image) or ""
    series = [one for one in IMAGES if one.tag[:5] == tag[:5]]
    return series if len(tag) == 5 else [one for one in series if one.tag <= tag][-1:]


def choose_image(cfg: ConfigContainer, typed: str | None) -> tuple[str, list[Problem]]:
    """The image, and what it lacks or may lack. The default is the newest that is not known to lack anything."""
    if typed is not None:
        return typed, image_problems(cfg, typed)
    found = {one.tag: _lacks(cfg, one) for one in reversed(IMAGES)}
    tag = next((tag for tag in found if all(problem.is_warning for problem in found[tag])), IMAGES[-1].tag)
    words = {
        True: "No released image is known to have every library that this config requires.",
        False: "No released image supports this config.",
    }
    return f"{NEMO}:{tag}", [replace(one, message=f"{words[one.is_warning]} {one.message}") for one in found[tag]]


def image_problems(cfg: ConfigContainer, image: str) -> list[Problem]:
    """An error for what it is known to lack, and a warning for what is not known."""
    if cfg.target.backend == "portable":
        return []
    tag, candidates = tag_of(image), images_named(image)
    if tag and tag[:5] < IMAGES[0].tag[:5]:
        message = f"NeMo {tag} is too old for the NVIDIA backend. Use --image {NEMO}:{IMAGES[-1].tag}."
        return [Problem((_FLAG,), message)]
    if not candidates:
        message = f"The library versions in {image} are unknown, so they are not checked until the job starts."
        return [Problem((_FLAG,), message, is_warning=True)]
    oldest, newest = (_lacks(cfg, one) for one in (candidates[0], candidates[-1]))
    if all(one.is_warning for one in newest) and (lacks := [one for one in oldest if not one.is_warning]):
        words = f"The tag {tag} may name more than one image. Use --image {NEMO}:{candidates[-1].tag}."
        return [replace(one, message=f"{words} {one.message}", is_warning=True) for one in lacks]
    return newest


def without_answered(warnings: list[Problem], image: str | None) -> list[Problem]:
    """`check`'s warnings, less those about library versions where the image's are known."""
    known = image is not None and images_named(image)
    return [problem for problem in warnings if not (known and problem.rule == UNSAFE_KERNEL.name)]


def resolve_on_image(
    args: argparse.Namespace, image: str | None, environ: Mapping[str, str] | None = None
) -> tuple[Resolution, list[Problem]]:
    """Resolve a command line for an image. Each warning's `fix` holds overrides that were added to it.

    Someone who names a model and an image, and no recipe, asks for that model on that image: the features that the
    recipe would bring and the image cannot run are left out. A recipe that is named, or a key that is typed, is kept.
    """
    args, added = copy.copy(args), list[Problem]()
    resolution = resolve(args, environ=environ)
    named = images_named(image) if image and args.recipe is None else []
    while named and (lack := _avoidable(resolution, named[-1])):
        added.append(lack)
        args.overrides = [*args.overrides, *lack.fix]
        resolution = resolve(args, environ=environ)
    return resolution, added


def _avoidable(resolution: Resolution, image: Image) -> Problem | None:
    """The first feature that the image cannot run, and that overrides of keys that were not typed can leave out."""
    if resolution.config.target.backend == "portable":
        return None
    for need, sentence in unmet(resolution.config, image.software()):
        words = tuple(need.without.split())
        if all("=" in word and not resolution.is_typed(word.partition("=")[0]) for word in words):
            message = (
                f"NeMo {image.tag}: {sentence} Added {need.without} to turn that feature off, so this run differs "
                "from the tuned recipe. Use a newer image to keep the feature."
            )
            return Problem((need.key,), message, is_warning=True, fix=words)
    return None


def _lacks(cfg: ConfigContainer, image: Image) -> list[Problem]:
    if cfg.target.backend == "portable":
        return []
    stated, found = image.stated(), missing(cfg, image.software())
    on_rubin = cfg.target.gpu is not None and GPUS[cfg.target.gpu].architecture == "Rubin"
    if on_rubin and release(image.cuda) < release(_RUBIN_CUDA):
        message = f"Rubin needs CUDA {_RUBIN_CUDA} or newer (found {image.cuda}). Use --image {NEMO}:{IMAGES[-1].tag}."
        found.append(Problem((_FLAG,), message))
    lacking = {problem.keys[0] for problem in found}
    for need in (need for need in needs.needs(cfg) if need.key not in lacking):
        doubts = [
            f"{name} {least} or newer" if least else name
            for name, least in need.libraries.items()
            if name in stated and stated[name] is None and (least or name == needs.DEEP_EP_2)
        ]
        if doubts:
            message = f"{need.feature} needs {' and '.join(doubts)}, and the image is not known to have that."
            found.append(
                Problem((need.key,), f"{message} To turn the feature off, add: {need.without}", is_warning=True)
            )
        if image.tag.startswith("26.02") and needs.DEEP_EP in need.libraries:
            message = f"The image's release notes list DeepEP as unsupported. To turn DeepEP off, add: {need.without}"
            found.append(Problem((need.key,), message, is_warning=True))
    return [replace(problem, message=f"NeMo {image.tag}: {problem.message}") for problem in found]
