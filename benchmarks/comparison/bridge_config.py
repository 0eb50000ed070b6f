"""Megatron-Bridge's config for a recipe, as its `run_script.py` would train it. Call `peer.load` first."""

import contextlib
import importlib
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from comparison import peer, published_models
from perf_recipes.config import ConfigContainer
from perf_recipes.config.spellings import ALIASES
from perf_recipes.runtime.backends.nvidia.precision import quantization_recipe

# Its wheel lacks the file that has these. They are from its repository, at commit 067f987d.
_PRECISIONS_OF_SUPER = {
    "*.linear_qkv": "bf16",
    "*.linear_proj": "bf16",
    "*mlp.fc[12]_latent_proj": "bf16",
    "mtp.*": "bf16",
    "*mixer.out_proj": "mxfp8",
}


def recipe(name: str) -> Any:
    from megatron.bridge.training.config import MockGPTDatasetConfig

    config = _call(name)
    # run_script.py does these two.
    if "_bf16" in name and config.optimizer.optimizer == "adam":
        config.optimizer.use_precision_aware_optimizer = True
    plain = dict.fromkeys(("reset_attention_mask", "reset_position_ids", "eod_mask_loss"), False)
    if not getattr(config.model, "sequence_packing_scheduler", None):  # whose recipes bring their own packed rows
        config.dataset = MockGPTDatasetConfig(
            seq_length=config.model.seq_length, random_seed=1234, split="99990,8,2", dataloader_type="single", **plain
        )
    config.dataset.num_workers, config.dataset.persistent_workers, config.dataset.pin_memory = 0, False, False
    config.checkpoint.save, config.checkpoint.async_save = None, False  # saves and evaluation are not compared
    config.validation.eval_iters, config.train.eval_iters = 0, None
    if config.tokenizer.tokenizer_type != "NullTokenizer":  # the Hub's would give only the vocabulary's size
        size = config.model.vocab_size or published_models.MODELS[published_models.NANO]["vocab_size"]
        config.tokenizer = type(config.tokenizer)(tokenizer_type="NullTokenizer", vocab_size=size)
    return config


def _call(name: str) -> Any:
    (holder := ConfigContainer()).model.quant_recipe = _PRECISIONS_OF_SUPER
    modules = peer.recipe_modules()
    with tempfile.TemporaryDirectory() as models, contextlib.chdir(models), contextlib.ExitStack() as stack:
        published_models.write(Path(models))
        for module in map(importlib.import_module, set(modules.values())):  # a recipe may start from another GPU's
            if hasattr(module, loader := "load_quantization_recipe"):
                stack.enter_context(mock.patch.object(module, loader, lambda path: quantization_recipe(holder)))
        return getattr(importlib.import_module(modules[name]), f"{name}_config")()


def get(config: Any, key: str) -> Any:
    """Its value of one of our keys."""
    section, _, name = key.partition(".")
    return config.env_vars.get(name) if section == "env_vars" else getattr(getattr(config, section), name, None)


def change(config: Any, changes: dict[str, Any]) -> None:
    """Make a recipe smaller. The learning rate keeps its schedule, as it does in our configs."""
    if config.scheduler.lr_decay_iters is None:
        config.scheduler.lr_decay_iters = config.train.train_iters
    for key, value in changes.items():
        if not key.startswith("target."):  # it learns the number of GPUs from the job
            assign(config, key, value)
    if "model.hybrid_layer_pattern" in changes and getattr(config.model, "csa_compress_ratios", None):
        _follow_pattern(config.model)
    if "model.vocab_size" in changes:
        config.tokenizer.vocab_size = changes["model.vocab_size"]


def _follow_pattern(model: Any) -> None:
    """Bridge states DeepSeek-V4's layers three times."""
    from megatron.bridge.models.deepseek import deepseek_v4_bridge as v4

    stages = model.hybrid_layer_pattern.split("|")
    model.csa_compress_ratios = v4._dsv4_hybrid_csa_compress_ratios(
        "".join(stages), model.mtp_hybrid_override_pattern, model.mtp_num_layers
    )
    v4.set_deepseek_v4_pipeline_model_parallel_layout(model, logical_layers_per_stage=[len(one) // 2 for one in stages])


def assign(config: Any, key: str, value: Any) -> None:
    """Set one of our keys, in each place where Bridge holds that fact."""
    if key.startswith("env_vars."):
        changed = dict(config.env_vars) | {key.removeprefix("env_vars."): value}
        config.env_vars = {name: setting for name, setting in changed.items() if setting is not None}
        return
    if key == "model.cuda_graph_impl":
        config.model.external_cuda_graph = False  # its deprecated spelling
    spellings = [key, *(alias for alias, home in ALIASES.items() if home == key)]
    places = [(getattr(config, section), name) for section, _, name in (s.partition(".") for s in spellings)]
    held = [(section, name) for section, name in places if hasattr(section, name)]
    assert held, f"Megatron-Bridge has no {key}"
    for section, name in held:
        setattr(section, name, None if name in _DEPRECATED else value)


_DEPRECATED = ("cuda_graph_scope", "moe_hybridep_num_sms", "moe_deepep_num_sms")
