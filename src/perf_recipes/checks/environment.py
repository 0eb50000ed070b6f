"""Variables that contradict the config. Derived values never do, so these catch what was exported or typed."""

from collections.abc import Iterator

from perf_recipes.config import GPUS, ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EP, TP
from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.findings import Problem, error, setting, warning
from perf_recipes.tuning import precision_of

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
            yield error("hybridep-ranks", (ENV_PREFIX + _RANKS, EP), f"{message} {_FIX}")
    if cfg.ddp.use_megatron_fsdp and cfg.target.backend != "portable" and env.get(_CONNECTIONS) == "1":
        message = f"{_CONNECTIONS}=1 would serialize the collectives of ddp.use_megatron_fsdp=true."
        yield error("fsdp-connections", (ENV_PREFIX + _CONNECTIONS, "ddp.use_megatron_fsdp"), f"{message} {_FIX}")
    expandable = "expandable_segments:True" in env.get(_ALLOCATOR, "")
    if model.cuda_graph_impl != "none" and expandable and env.get(_REGISTER) != "0":
        yield error(
            "graph-registration",
            (ENV_PREFIX + _REGISTER, ENV_PREFIX + _ALLOCATOR, "model.cuda_graph_impl"),
            f"NCCL cannot register the expandable segments of {_ALLOCATOR} in a CUDA graph. Set {_REGISTER}=0.",
            {ENV_PREFIX + _REGISTER: 0},
        )
    if cfg.target.backend != "portable":
        yield from _engine(cfg, env)


def _engine(cfg: ConfigContainer, env: dict[str, str]) -> Iterator[Problem]:
    model = cfg.model
    for rule, key, name, wanted in (
        ("deterministic-environment", "model.deterministic_mode", "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0"),
        ("offload-environment", "model.fine_grained_activation_offloading", "NVTE_CPU_OFFLOAD_V1", "1"),
    ):
        if cfg.get(key) and cfg.target.gpu and env.get(name) != wanted:
            message = f"{setting(cfg, key)} needs {name}={wanted}, not {env.get(name, 'unset')}. {_FIX}"
            yield error(rule, (ENV_PREFIX + name, key), message, {ENV_PREFIX + name: int(wanted)})
    free, kernel = "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "NVTE_CUTEDSL_FUSED_GROUPED_MLP"
    gated = model.use_transformer_engine_op_fuser and model.gated_linear_unit and model.moe_mlp_glu_interleave_size
    if gated and precision_of(cfg) in ("fp8mx", "nvfp4") and (env.get(free), env.get(kernel)) == ("0", "1"):
        name, value = (kernel, 0) if cfg.get("model.deterministic_mode") else (free, 1)
        message = f"The fused gated experts of {kernel}=1 have no deterministic form for {free}=0. Set {name}={value}."
        yield error(
            "deterministic-experts", (ENV_PREFIX + free, ENV_PREFIX + kernel), message, {ENV_PREFIX + name: value}
        )
    on_hopper = cfg.target.gpu is not None and GPUS[cfg.target.gpu].architecture == "Hopper"
    needs_queues = cfg.ddp.use_megatron_fsdp or cfg.comm_overlap.overlap_moe_expert_parallel_comm
    split = model.tensor_model_parallel_size * model.context_parallel_size > 1
    if on_hopper and split and not needs_queues and env.get(_CONNECTIONS) != "1":
        message = f"On Hopper, tensor and context parallelism overlap their collectives only with {_CONNECTIONS}=1."
        yield warning("hopper-connections", (ENV_PREFIX + _CONNECTIONS, TP), f"{message} {_FIX}")
