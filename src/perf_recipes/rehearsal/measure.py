"""One rank's rehearsal: the product's own loop, stepped until nothing new happens."""

import gc
import math
import resource
import time
from collections import defaultdict
from typing import Any

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.rehearsal.ledger import Ledger
from perf_recipes.rehearsal.report import Measurement
from perf_recipes.rehearsal.sampling import steps_to_settle
from perf_recipes.runtime.backends.base import Backend
from perf_recipes.runtime.trainer import training


def measure(cfg: ConfigContainer, backend: Backend, ledger: Ledger) -> Measurement:
    """Build, warm up, capture if the config has graphs, and take one more step, which is the one reported."""
    began = time.process_time()
    with training(cfg, backend) as trainer:
        parameters = [pair for chunk in trainer.model for pair in chunk.named_parameters()]
        sizes = _count(cfg, parameters)
        weights = _names_by_shape(parameters)
        del parameters
        gc.collect()
        peaks = [ledger.take()[1]]
        captures = 0
        for _ in range(steps_to_settle(cfg)):
            trainer.step()
            tally, peak = ledger.take()
            peaks.append(peak)
            captures += tally.events["graph captures"]
        resident = ledger.live
    return Measurement(
        step=tally,
        parameters=sizes[0],
        stage_parameters=sizes[1],
        weights=weights,
        peaks=peaks,
        resident=resident,
        graphs=captures,
        stand_ins=ledger.stand_ins,
        cpu_s=time.process_time() - began,
        host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


def _count(cfg: ConfigContainer, parameters: list[tuple[str, Any]]) -> tuple[int, int]:
    """The parameters that this rank computes with, and the distinct ones of its whole pipeline stage."""
    own = stage = 0
    for name, parameter in parameters:
        original = getattr(parameter, "orig_param", parameter)  # Megatron-FSDP shows shards in its place
        size = math.prod(_shape(parameter))
        own += size
        if not getattr(original, "shared", False):  # a copy of the first stage's embedding
            stage += size * _shards(cfg, name, original)
    return own, stage


def _shape(parameter: Any) -> tuple[int, ...]:
    """The shape that a parameter has once it is gathered for use."""
    is_shard = getattr(parameter, "is_gtp_weight_remat", False)
    return tuple(parameter._unsharded_shape if is_shard else getattr(parameter, "orig_param", parameter).shape)


def _shards(cfg: ConfigContainer, name: str, parameter: Any) -> int:
    model, is_split = cfg.model, getattr(parameter, "tensor_model_parallel", False)
    if ".experts." not in name:
        return model.tensor_model_parallel_size if is_split else 1
    is_split = "linear_fc2.bias" not in name
    return model.expert_model_parallel_size * (expert_tensor_parallel_size(cfg) if is_split else 1)


def _names_by_shape(parameters: list[tuple[str, Any]]) -> dict[tuple[bool, tuple[int, ...]], list[str]]:
    """Kernels see a weight's shape and not its name, so matmuls are named by the modules that have that shape."""
    names: defaultdict[tuple[bool, tuple[int, ...]], set[str]] = defaultdict(set)
    for name, parameter in parameters:
        shape = _shape(parameter)[-2:]
        module = ".".join(part for part in name.split(".")[:-1] if not part.isdecimal()).split(".")[-2:]
        label = "output_layer" if module[-1] in ("word_embeddings", "output_layer") else ".".join(module)
        names[".experts." in name, shape].add(label)
    return {key: sorted(labels) for key, labels in names.items()}
