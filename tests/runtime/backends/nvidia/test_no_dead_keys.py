"""Every key that any recipe sets is followed to the library code that takes it.

A field of a Megatron-Core config counts only if library code other than the config's own reads it during a rehearsal,
and finds the recipe's value there. Recipes are rehearsed, at reduced depth, until every key has been seen.
"""

import functools
import importlib.util
import mmap
from collections import Counter
from pathlib import Path

import pytest
from support import consumers

from perf_recipes import config
from perf_recipes.catalog import list_recipes
from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import weight_shards
from perf_recipes.config.spellings import ALIASES
from perf_recipes.rehearsal import wheel
from perf_recipes.rehearsal.processes import RehearsalError, run_in_rehearsal
from perf_recipes.rehearsal.sampling import with_microbatches
from perf_recipes.resolve import resolve

# Keys that reach a call and not a config object: where, and the value there if it is not the key's own.
CALLS = {
    "model.vocab_size": ("Model(vocab_size)", config.padded_vocab_size),
    "model.make_vocab_size_divisible_by": ("Model(vocab_size)", config.padded_vocab_size),
    "model.hybrid_layer_pattern": ("Model(hybrid_layer_pattern)", config.full_hybrid_pattern),
    "model.mtp_hybrid_override_pattern": ("Model(hybrid_layer_pattern)", config.full_hybrid_pattern),
    **{
        f"model.{name}": (f"Model({name})", None) for name in ("position_embedding_type", "rotary_base", "rope_scaling")
    },
    "model.rope_scaling_factor": ("Model(rope_scaling_factor)", None),
    "model.init_method_std": ("init_method(std)", None),
    "model.seq_length": ("schedule(seq_length)", None),
    "train.micro_batch_size": ("schedule(micro_batch_size)", None),
    "train.global_batch_size": ("schedule(num_microbatches)", config.num_microbatches),
    "train.train_iters": ("Scheduler(wd_incr_steps)", None),
    "optimizer.lr": ("Scheduler(max_lr)", None),
    "optimizer.min_lr": ("Scheduler(min_lr)", None),
    "scheduler.lr_warmup_init": ("Scheduler(init_lr)", None),
    "scheduler.lr_warmup_iters": ("Scheduler(lr_warmup_steps)", None),
    "scheduler.lr_decay_iters": ("Scheduler(lr_decay_steps)", None),
    "scheduler.lr_decay_style": ("Scheduler(lr_decay_style)", None),
    "scheduler.lr_wsd_decay_iters": ("Scheduler(wsd_decay_steps)", None),
    "scheduler.start_weight_decay": ("Scheduler(start_wd)", None),
    "scheduler.end_weight_decay": ("Scheduler(end_wd)", None),
    "model.expert_tensor_parallel_size": ("initialize_model_parallel(expert_tensor_parallel_size)", None),
    "model.tensor_parallel_num_weight_shards": ("initialize_model_parallel(gtp_remat_size)", weight_shards),
    "model.expert_tensor_parallel_num_weight_shards": ("initialize_model_parallel(expert_gtp_remat_size)", None),
    "model.gtp_remat_nccl_ub": ("register_gtp_symm_pool(collectives)", None),
    "dist.distributed_timeout_minutes": ("initialize_model_parallel(distributed_timeout_minutes)", None),
    "dist.high_priority_stream_groups": ("initialize_model_parallel(high_priority_stream_groups)", None),
    "dist.enable_megatron_core_experimental": ("set_experimental_flag(flag)", None),
    "model.use_te_rng_tracker": ("seed(te_rng_tracker)", None),
    "model.cuda_graph_warmup_steps": ("FullCudaGraphWrapper(cuda_graph_warmup_steps)", None),
    "model.tp_comm_bootstrap_backend": ("initialize_ub(bootstrap_backend)", None),
    "comm_overlap.tp_comm_overlap_cfg": ("initialize_ub(ub_cfgs)", lambda cfg: [cfg.comm_overlap.tp_comm_overlap_cfg]),
    "ddp.align_param_gather": ("param_sync_func is set", None),
    "ddp.fsdp_manual_registration": ("NCCL took buffers", None),
    "optimizer.optimizer_cuda_graph": ("optimizer is graphed", None),
}
# Keys that some recipes hold ready for a switch that they leave as it is. They are followed with the switch thrown.
DORMANT = {
    "mixed_precision.num_layers_at_start_in_bf16": "mixed_precision.first_last_layers_bf16=true",
    "mixed_precision.num_layers_at_end_in_bf16": "mixed_precision.first_last_layers_bf16=true",
    "model.cp_comm_type": "model.context_parallel_size=2",
    "model.add_qkv_bias": "model.add_bias_linear=false",
}
# What the product itself takes: the job's description, the architecture's source, and the loop's own collector.
OURS = ("target.", "model.hf_model_", "train.manual_gc")

# Variables of libraries that come with the container, and so cannot be searched here.
ELSEWHERE = {
    "DeepEP": """NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN NUM_OF_TOKENS_PER_CHUNK_COMBINE_API NVLINK_DOMAIN_SIZE
        USE_MNNVL NUM_OF_IN_FLIGHT_S2G_DISPATCH_API NUM_OF_STAGES_DISPATCH_API""",
    "libnccl_ep.so": "NCCL_EP_COMBINE_SMS NCCL_EP_HT_EM_PULL_PUSH",
    "libtransformer_engine.so": """NVTE_CUDNN_MXFP8_NORM_OUTPUT_IN_INPUT_DTYPE NVTE_NORM_BWD_USE_CUDNN
        NVTE_TENSOR_HANDLE_POOL_SIZE_MB""",
    "nvidia-cudnn-frontend": "CUDNNFE_CLUSTER_OVERLAP_MARGIN",
}


@functools.cache
def settings():
    """For each recipe, the keys that it takes away from their defaults."""
    defaults = ConfigContainer()
    resolved = {recipe.name: resolve([recipe.name], environ={}).config for recipe in list_recipes()}
    return {
        name: {key for key, value in cfg.flat(aliases=False).items() if value != defaults.get(key)}
        for name, cfg in resolved.items()
    }


def shallow(name, switches):
    """The last pipeline stage of two, where there is a pipeline, has every kind of module."""
    full = resolve([name], environ={}).config.model
    stages = min(full.pipeline_model_parallel_size, 2)
    chunks = ["-vp", "2"] if full.virtual_pipeline_model_parallel_size else []
    depth = 8 if full.enable_mhc_connections else 4 if chunks or full.hybrid_layer_pattern else 2
    cfg = resolve([name, "--num_layers", str(depth), "-pp", str(stages), *chunks, *switches], environ={}).config
    return with_microbatches(cfg, stages)


def consumed(cfg, seen, key):
    if key in CALLS:
        place, expected = CALLS[key]
        return place in seen and seen[place] == (expected(cfg) if expected else cfg.get(key))
    spellings = [key, *(alias for alias, home in ALIASES.items() if home == key)]
    return any(name in seen and same(seen[name], cfg.get(name)) for name in spellings)


def same(found, value):
    return sorted(map(str, found)) == sorted(map(str, value)) if isinstance(value, list) and found else found == value


@pytest.mark.sweep
@pytest.mark.timeout(1200)
def test_every_setting_reaches_the_library_that_acts_on_it():
    defaults, tried, misses, broken = ConfigContainer(), set(), Counter(), {}
    unseen = {key for keys in settings().values() for key in keys if not key.startswith((*OURS, "env_vars."))}
    while hopeful := {key for key in unseen if misses[key] < 8}:
        name = max(settings().keys() - tried, key=lambda name: (len(settings()[name] & hopeful), name))
        if not settings()[name] & hopeful:
            break
        tried.add(name)
        cfg = shallow(name, {DORMANT[key] for key in settings()[name] & hopeful & DORMANT.keys() if misses[key]})
        try:
            seen = run_in_rehearsal(cfg, cfg.target.num_gpus - 1, consumers.follow)
        except RehearsalError as error:
            broken[name] = error.message
            misses.update(settings()[name] & hopeful)
            continue
        wanted = settings()[name] & unseen
        found = {key for key in wanted if cfg.get(key) != defaults.get(key) and consumed(cfg, seen, key)}
        print(name, {key: (cfg.get(key), seen.get(key, "unread")) for key in wanted - found})
        unseen -= found
        misses.update(wanted - found)
    assert (sorted(unseen), broken) == ([], {})


def library_files():
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    yield from wheel.fetch(wheel.DEFAULT_VERSION).rglob("*.py")
    yield from (site / "megatron" / "core").rglob("*.py")
    yield from (site / "torch" / "_inductor" / "config.py", site / "torch" / "distributed" / "distributed_c10d.py")
    for pattern in ("torch/lib/libc10*.so", "torch/lib/libtorch_cuda.so", "nvidia/nccl/lib/libnccl.so*"):
        yield from site.glob(pattern)


def test_every_variable_is_named_by_a_library():
    unread = {key.removeprefix("env_vars.") for keys in settings().values() for key in keys if "env_vars." in key}
    unread -= {name for names in ELSEWHERE.values() for name in names.split()}
    for path in filter(lambda path: path.stat().st_size, library_files()):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            unread = {name for name in unread if content.find(name.encode()) < 0}
    assert sorted(unread) == []
