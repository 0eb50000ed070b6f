"""What the GPU can compute, and how far NVLink reaches."""

from collections.abc import Iterator

from perf_recipes.config import GPUS, ConfigContainer, Gpu, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EP, TP
from perf_recipes.config.precisions import FORMAT_KEYS
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.needs import GENERATIONS, needs
from perf_recipes.resolve.overrides import parse_override
from perf_recipes.resolve.retarget import is_retargeted
from perf_recipes.tuning import precision_of

GPU_GENERATION = Rule("gpu-generation", "impossible")
UNTUNED = Rule("untuned", "policy")
DEEPEP_ON_RACKS = Rule("deepep-on-racks", "policy")
EXPERTS_LEAVE_NVLINK = Rule("experts-leave-nvlink", "policy")
TP_OVERLAP_LEAVES_NVLINK = Rule("tp-overlap-leaves-nvlink", "policy")
TP_LEAVES_NVLINK = Rule("tp-leaves-nvlink", "policy")

_BACKEND = "model.moe_flex_dispatcher_backend"


def problems(resolution: Resolution) -> Iterator[Problem]:
    """Nothing is said of a config that names no GPU, or that runs on whatever this machine has."""
    cfg = resolution.config
    if cfg.target.gpu is None or cfg.target.proxy == "local":
        return
    if is_retargeted(resolution):
        yield _untuned(resolution)
    if cfg.target.backend != "portable":
        yield from _generation(cfg, GPUS[cfg.target.gpu])
    yield from _nvlink(resolution, GPUS[cfg.target.gpu])


def _untuned(resolution: Resolution) -> Problem:
    now, tuned = (f"{cfg.target.gpu} in {precision_of(cfg)}" for cfg in (resolution.config, resolution.original))
    keys = ("target.gpu",) if resolution.changed("target.gpu") else FORMAT_KEYS
    return UNTUNED.warning(
        keys,
        f"This config is untuned: the recipe was tuned for {tuned}, and nobody tuned it for {now}. "
        "`perf-recipes tune` looks for a better layout.",
    )


def _generation(cfg: ConfigContainer, gpu: Gpu) -> Iterator[Problem]:
    found = f"{cfg.target.gpu} is {gpu.architecture}"
    for need in needs(cfg):
        if gpu.compute_capability < need.capability:
            message = (
                f"{need.feature} ({setting(cfg, need.key)}) needs {GENERATIONS[need.capability]} or later, and {found}."
            )
            proposal = dict(parse_override(word) for word in need.without.split() if "=" in word)
            other = f" To retarget the precision, give -c {'fp8_cs' if gpu.fp8_tflops else 'bf16'}."
            advice = f"Try {need.without}." + other * (need.key in FORMAT_KEYS)
            yield GPU_GENERATION.error((need.key, "target.gpu"), f"{message} {advice}", proposal)


def _nvlink(resolution: Resolution, gpu: Gpu) -> Iterator[Problem]:
    cfg, reach = resolution.config, gpu.nvlink_domain
    domain = f"the {reach}-GPU NVLink domain of {cfg.target.gpu}"
    group = cfg.get(EP) * expert_tensor_parallel_size(cfg)
    if cfg.get(_BACKEND) == "deepep" and gpu.gpus_per_node < min(group, reach):
        message = (
            f"{_BACKEND}=deepep expects NVLink nodes of 8 GPUs joined by RDMA, but {cfg.target.gpu} has "
            f"{gpu.gpus_per_node} in a node and NVLink across the rack. Try {_BACKEND}=hybridep."
        )
        yield DEEPEP_ON_RACKS.error((_BACKEND, "target.gpu"), message, {_BACKEND: "hybridep"})
    if cfg.model.num_moe_experts and group > reach and cfg.get(EP) > resolution.original.get(EP):
        message = f"{setting(cfg, EP)} is wider than {domain}, so part of each token exchange crosses the network."
        yield EXPERTS_LEAVE_NVLINK.warning((EP, "target.gpu"), f"{message} Use a deeper pipeline instead.")
    if cfg.get(TP) > reach and cfg.comm_overlap.tp_comm_overlap:
        key = "comm_overlap.tp_comm_overlap"
        message = f"{key}=true works over NVLink only, and {setting(cfg, TP)} is wider than {domain}. Try {key}=false."
        yield TP_OVERLAP_LEAVES_NVLINK.error((key, TP), message, {key: False})
    elif cfg.get(TP) > reach:
        message = f"{setting(cfg, TP)} is wider than {domain}, so every layer waits for the network. Lower it."
        yield TP_LEAVES_NVLINK.warning((TP, "target.gpu"), message)
