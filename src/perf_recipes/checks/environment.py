"""Variables that contradict the config. Derived values never do, so these catch what was exported or typed."""

from collections.abc import Iterator

from perf_recipes.checks.findings import Problem, setting
from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.resolve.shape import EP

_RANKS = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_REGISTER = "NCCL_GRAPH_REGISTER"
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_FIX = "Unset it, and the right value is derived."


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Values left over from a job with another layout."""
    model, env = cfg.model, {name: str(value) for name, value in cfg.env_vars.items()}
    if model.moe_flex_dispatcher_backend == "hybridep" and _RANKS in env:
        ranks, group = cfg.env_vars[_RANKS], model.expert_model_parallel_size * expert_tensor_parallel_size(cfg)
        if not env[_RANKS].isdecimal() or int(ranks) == 0 or group % int(ranks):
            message = f"{_RANKS}={ranks} does not divide the {group} ranks that exchange tokens ({setting(cfg, EP)})."
            yield Problem((ENV_PREFIX + _RANKS, EP), f"{message} {_FIX}")
    if cfg.ddp.use_megatron_fsdp and env.get(_CONNECTIONS) == "1":
        message = f"{_CONNECTIONS}=1 would serialize the collectives of ddp.use_megatron_fsdp=true."
        yield Problem((ENV_PREFIX + _CONNECTIONS, "ddp.use_megatron_fsdp"), f"{message} {_FIX}")
    expandable = "expandable_segments:True" in env.get(_ALLOCATOR, "")
    if model.cuda_graph_impl != "none" and expandable and env.get(_REGISTER) != "0":
        yield Problem(
            (ENV_PREFIX + _REGISTER, ENV_PREFIX + _ALLOCATOR, "model.cuda_graph_impl"),
            f"NCCL cannot register the expandable segments of {_ALLOCATOR} in a CUDA graph. Set {_REGISTER}=0.",
        )
