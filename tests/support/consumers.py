"""In a rehearsal process: note who takes each setting, while the product's own loop runs."""

import enum
import functools
import inspect
import sys

CONFIG_PLUMBING = {"__post_init__", "__init__", "__repr__", "__eq__", "validate", "from_config"}


def _watch_reads(config_class, section, seen):
    def read(self, name):
        value = object.__getattribute__(self, name)
        caller = sys._getframe(1)
        module = caller.f_globals.get("__name__", "")
        by_itself = caller.f_code.co_name in CONFIG_PLUMBING and module.endswith("_config")
        if module.startswith(("megatron.", "transformer_engine.")) and not by_itself:
            seen.setdefault(f"{section}.{name}", _plain(value))
        return value

    config_class.__getattribute__ = read


def _watch_calls(owner, name, label, seen):
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*args, **kwargs):
        for argument, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
            seen[f"{label}({argument})"] = _plain(value)
        return function(*args, **kwargs)

    setattr(owner, name, call)


def _plain(value):
    """Torch's and Megatron-Core's objects as the config spells them."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "matchers"):
        return {matcher.pattern: matcher.config_key for matcher in value.matchers}
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return value.__name__ if inspect.isfunction(value) else getattr(value, "input_data", type(value).__name__)


def follow(cfg, backend, ledger):
    """Each config field that library code read, and each argument of the calls that take the others."""
    from megatron.core import config as flags
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.tensor_parallel import gtp_api
    from megatron.core.transformer import TransformerConfig
    from transformer_engine.pytorch.module import base

    from perf_recipes.rehearsal.sampling import steps_to_settle
    from perf_recipes.runtime import model, trainer

    seen = {}
    _watch_reads(TransformerConfig, "model", seen)
    _watch_reads(DistributedDataParallelConfig, "ddp", seen)
    _watch_reads(OptimizerConfig, "optimizer", seen)
    _watch_calls(GPTModel, "__init__", "Model", seen)
    _watch_calls(HybridModel, "__init__", "Model", seen)
    _watch_calls(OptimizerParamScheduler, "__init__", "Scheduler", seen)
    _watch_calls(FullCudaGraphWrapper, "__init__", "FullCudaGraphWrapper", seen)
    _watch_calls(parallel_state, "initialize_model_parallel", "initialize_model_parallel", seen)
    _watch_calls(trainer.distributed.tensor_parallel, "model_parallel_cuda_manual_seed", "seed", seen)
    _watch_calls(flags, "set_experimental_flag", "set_experimental_flag", seen)
    _watch_calls(gtp_api, "register_gtp_symm_pool", "register_gtp_symm_pool", seen)
    _watch_calls(base, "initialize_ub", "initialize_ub", seen)
    _watch_calls(model, "unimodal_build_distributed_models", "build", seen)
    with trainer.training(cfg, backend) as started:
        schedule = started._forward_backward

        def watched_schedule(**arguments):
            seen.update({f"schedule({name})": value for name, value in arguments.items() if type(value) is int})
            return schedule(**arguments)

        started._forward_backward = watched_schedule
        for _ in range(steps_to_settle(cfg)):
            started.step()
        config = started.config
        seen["init_method(std)"] = config.init_method.keywords["std"]
        seen["param_sync_func is set"] = config.param_sync_func is not None
        seen["optimizer is graphed"] = type(started._update).__name__ == "OptimizerCudaGraphWrapper"
        seen["NCCL took buffers"] = any(name.startswith("nccl.") for name in ledger.stand_ins)
    return seen
