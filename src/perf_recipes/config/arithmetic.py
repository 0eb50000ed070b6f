"""Sizes that follow from the config. Quotients round down: `perf_recipes.checks` refuses those that leave a rest."""

from perf_recipes.config.container import ConfigContainer

TP, CP = "model.tensor_model_parallel_size", "model.context_parallel_size"
PP, VP = "model.pipeline_model_parallel_size", "model.virtual_pipeline_model_parallel_size"
EP, ETP = "model.expert_model_parallel_size", "model.expert_tensor_parallel_size"
EXPERT_ROWS = 256
"""Transformer Engine's grouped matmuls pad each expert's tokens to a multiple of this."""


def round_up(size: int, multiple: int) -> int:
    """The least multiple that is not below `size`."""
    return -(-size // multiple) * multiple


def padded_vocab_size(cfg: ConfigContainer) -> int:
    """Rows of the embedding that is built."""
    return rounded_vocab_size(cfg) if cfg.model.should_pad_vocab else cfg.model.vocab_size


def rounded_vocab_size(cfg: ConfigContainer) -> int:
    """The next size that gives each tensor-parallel rank a multiple of `make_vocab_size_divisible_by`."""
    return round_up(cfg.model.vocab_size, cfg.model.make_vocab_size_divisible_by * cfg.model.tensor_model_parallel_size)


def model_parallel_size(cfg: ConfigContainer) -> int:
    """GPUs that hold one copy of the dense layers."""
    model = cfg.model
    return model.tensor_model_parallel_size * model.pipeline_model_parallel_size * model.context_parallel_size


def weight_shards(cfg: ConfigContainer) -> int:
    """Data-parallel ranks that share one copy of the dense weights under generalized tensor parallelism."""
    shards, split = cfg.get("model.tensor_parallel_num_weight_shards"), cfg.model.tensor_model_parallel_size
    return int(max(shards // split if shards else cfg.get("model.gtp_weight_remat_size"), 1))


def expert_weight_shards(cfg: ConfigContainer) -> int:
    """The same for the experts' weights."""
    shards, split = cfg.get("model.expert_tensor_parallel_num_weight_shards"), expert_tensor_parallel_size(cfg)
    return int(max(shards // split if shards else cfg.get("model.expert_gtp_weight_remat_size"), 1))


def data_parallel_size(cfg: ConfigContainer) -> int:
    """Copies of the dense layers."""
    return cfg.target.num_gpus // model_parallel_size(cfg)


def bucket_size(cfg: ConfigContainer) -> int:
    """The parameters at which a gradient bucket is full, unless `ddp.num_buckets` is set: Megatron-Core's rule."""
    return cfg.ddp.bucket_size or max(40, data_parallel_size(cfg) * cfg.model.context_parallel_size) * 1_000_000


def expert_tensor_parallel_size(cfg: ConfigContainer) -> int:
    """GPUs over which one expert is split."""
    return cfg.model.expert_tensor_parallel_size or cfg.model.tensor_model_parallel_size


def expert_grid_size(cfg: ConfigContainer) -> int:
    """GPUs that hold one copy of the experts."""
    model = cfg.model
    return expert_tensor_parallel_size(cfg) * model.expert_model_parallel_size * model.pipeline_model_parallel_size


def expert_data_parallel_size(cfg: ConfigContainer) -> int:
    """Copies of each expert."""
    return cfg.target.num_gpus // expert_grid_size(cfg)


def num_microbatches(cfg: ConfigContainer) -> int:
    """Microbatches that each rank runs in a step."""
    return cfg.train.global_batch_size // (cfg.train.micro_batch_size * max(data_parallel_size(cfg), 1))


def pipeline_stages(cfg: ConfigContainer) -> int:
    """Chunks that the model is cut into: pipeline ranks times chunks on each."""
    return cfg.model.pipeline_model_parallel_size * (cfg.model.virtual_pipeline_model_parallel_size or 1)


def is_interleaved(cfg: ConfigContainer) -> bool:
    """Whether the interleaved pipeline schedule runs."""
    return 1 < cfg.model.pipeline_model_parallel_size < pipeline_stages(cfg)
