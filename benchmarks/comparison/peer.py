"""Megatron-Bridge, from its wheel alone.

It requires some thirty packages, for diffusion, vision, fine-tuning and dashboards, that pretraining a language model
never calls. Its own imports of those get placeholders, which raise if they are called once `load` has returned.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import sys
import types
from pathlib import Path
from typing import Any

from perf_recipes.rehearsal import wheel
from perf_recipes.runtime.patches.muon_import import import_muon

VERSION = "0.8.0"
_FAMILIES = ("deepseek", "gpt_oss", "kimi", "llama", "nemotronh", "qwen")
_BRIDGES = (
    *("deepseek.deepseek_v3_bridge", "deepseek.deepseek_v4_bridge", "gpt_oss.gpt_oss_bridge"),
    *("kimi.kimi_bridge", "llama.llama_bridge"),
    *("nemotronh.nemotron_h_bridge", "qwen.qwen3_moe_bridge", "qwen.qwen3_next_bridge"),
)
# Their __init__ imports every model that Bridge has. What is asked of them is looked up in these modules instead.
_HOLLOW = ("megatron.bridge", "megatron.bridge.models", "megatron.bridge.recipes")
_EXPORTERS = ("conversion.auto_bridge", "gpt_provider", "t5_provider", "mla_provider", "hybrid.hybrid_provider")
_UNUSED = {
    *("accelerate", "av", "comet_ml", "cv2", "datasets", "diffusers", "mistral_common", "mlflow", "modelopt"),
    *("nvidia_resiliency_ext", "open_clip", "peft", "qwen_vl_utils", "timm", "torchvision"),
}
_loading = False


def folder() -> Path:
    return wheel.unpacked("megatron-bridge", VERSION, "megatron/bridge/training/pretrain.py")


def recipe_modules() -> dict[str, str]:
    """The module of each of its pretraining recipes, found without importing any."""
    root = folder()
    return {
        name: ".".join(path.relative_to(root).with_suffix("").parts)
        for family in _FAMILIES
        for path in sorted(root.glob(f"megatron/bridge/perf_recipes/{family}/*/[a-z]*.py"))
        for name in re.findall(r"^(?:def )?([a-z]\w*_pretrain_\w+)_config\b", path.read_text("utf-8"), re.MULTILINE)
    }


def load() -> None:
    """Import its loop and its models."""
    global _loading
    os.environ["HF_HUB_OFFLINE"] = "1"  # a model that `published_models` lacks is an error, not a download
    import megatron
    from transformers.utils import import_utils

    for name, function in vars(import_utils).items():  # Transformers remembers each answer, so it is asked first
        if name.startswith("is_") and name[3:].removesuffix("_available") in _UNUSED:
            function()
    sys.path.append(str(folder()))
    megatron.__path__ = [*megatron.__path__, str(folder() / "megatron")]
    sys.meta_path.append(_Placeholders())
    for name in _HOLLOW:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder().joinpath(*name.split(".")))]
        package = sys.modules[name] = importlib.util.module_from_spec(spec)
        package.__getattr__ = _export
        setattr(sys.modules[spec.parent.rpartition(".")[0]], name.rpartition(".")[2], package)
    import_muon()  # or it could not build that optimizer
    _loading = True
    for name in (*(f"models.{bridge}" for bridge in _BRIDGES), "training.pretrain", "training.gpt_step"):
        importlib.import_module(f"megatron.bridge.{name}")
    for family in _FAMILIES:
        importlib.import_module(f"megatron.bridge.perf_recipes.{family}")
    _loading = False


def _export(name: str) -> Any:
    for module in _EXPORTERS if name[0].isupper() else ():
        source = folder().joinpath("megatron/bridge/models", *module.split(".")).with_suffix(".py")
        if re.search(rf"^class {name}\b", source.read_text("utf-8"), re.MULTILINE):
            return getattr(importlib.import_module(f"megatron.bridge.models.{module}"), name)
    raise AttributeError(name)


class _Absent(type):
    """A name from a package that is not here. It can be a base class, an annotation or a decorator."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (), {})

    def __getitem__(cls, key: Any) -> Any:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not _loading:
            raise NotImplementedError(f"Megatron-Bridge called {cls.__name__}, which the comparison does not install.")
        return cls


class _Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        frame = sys._getframe(1)
        while frame.f_back and "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        if name.partition(".")[0] in _UNUSED and frame.f_globals.get("__name__", "").startswith("megatron.bridge"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        module.__getattr__ = lambda name: getattr(_Absent(module.__name__, (), {}), name)
