"""Makes torch's meta device pose as one GPU of a cluster. The changes last as long as the process."""

import contextlib
from collections.abc import Iterator

import torch

from perf_recipes.config import ConfigContainer
from perf_recipes.config.gpus import GpuName
from perf_recipes.rehearsal.gpu import collectives, driver, fusion, graphs, tensors
from perf_recipes.rehearsal.gpu.dispatch import OnMeta
from perf_recipes.rehearsal.routing import ROUTING
from perf_recipes.rehearsal.sparsity import SPARSITY
from perf_recipes.runtime.ranks import Ranks


def install(gpu: GpuName) -> None:
    """Call this before any library that looks at the GPU is imported."""
    import torch._dynamo  # it takes note of torch's functions, and must see the real ones
    import torch.distributed.tensor  # noqa: F401

    driver.install(gpu)
    fusion.install()
    graphs.install()
    tensors.install()
    collectives.install()


@contextlib.contextmanager
def posing_as(cfg: ConfigContainer, ranks: Ranks) -> Iterator[None]:
    """Be one rank of the config's job, in a process group whose other members do not exist."""
    assert cfg.target.gpu is not None
    driver.describe(cfg.target.gpu, ranks.local_world_size)
    ROUTING.follow(cfg, _router_padding(cfg))
    SPARSITY.follow(cfg)
    collectives.join(ranks, _handed_over(cfg))
    torch.set_num_threads(1)
    with OnMeta():  # type: ignore[no-untyped-call]
        yield


def _handed_over(cfg: ConfigContainer) -> list[int]:
    """The shape that passes between stages. A wrong one fails in the first layer, or shows in the transfers."""
    model = cfg.model
    ranks = model.context_parallel_size * (model.tensor_model_parallel_size if model.sequence_parallel else 1)
    streams = model.mhc_num_residual_streams if model.enable_mhc_connections else 1
    return [model.seq_length // ranks, cfg.train.micro_batch_size, streams * model.hidden_size]


def _router_padding(cfg: ConfigContainer) -> int:
    if not cfg.model.moe_router_padding_for_quantization:
        return 1
    from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization

    from perf_recipes.runtime.megatron_config import transformer_config

    return int(get_align_size_for_quantization(transformer_config(cfg))) or 1
