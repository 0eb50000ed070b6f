"""The analytic counts that rehearsals are held to, and short ways to run one."""

from perf_recipes.config import data_parallel_size, flops_per_token, parameter_count
from perf_recipes.memory import estimate_memory
from perf_recipes.rehearsal import rehearse
from perf_recipes.rehearsal.sampling import fullest_rank_of
from support.command_lines import resolved

# NVIDIA's DeepSeek-V3 WorkloadRun guide.
GUIDE = """-a dummy -p dummy -m deepseek -s v3 -c bf16 -g gb300 -ng 64 -gn 4 -ms 50 -mb 1 -pp 1 -ep 64 --no-detach
    model.hidden_size=1024 model.kv_channels=64 model.pipeline_model_parallel_layout=null
    model.virtual_pipeline_model_parallel_size=null logger.log_throughput=true train.manual_gc=true
    train.manual_gc_interval=100"""


def every_stage(cfg):
    """One rank from each pipeline stage, which between them hold the whole model."""
    *earlier, last = range(cfg.model.pipeline_model_parallel_size)
    return [*(fullest_rank_of(cfg, stage) for stage in earlier), fullest_rank_of(cfg, last, cfg.target.num_gpus - 1)]


def parameters_missing(cfg, result):
    """The analytic count less the rehearsed one."""
    return parameter_count(cfg) - sum(rank.stage_parameters for rank in result.ranks)


def flops_ratio(cfg, result):
    """Rehearsed FLOPs over the formula's, less what that leaves out: recompute, routers, padding and Muon."""
    counted = sum(
        matmul["flops"]
        for rank in result.ranks
        for matmul in rank.matmuls
        if matmul["role"] not in ("recompute", "padding", "optimizer") and "router" not in matmul["name"]
    )
    tokens = cfg.train.global_batch_size // data_parallel_size(cfg) * cfg.model.seq_length
    sharing = cfg.model.tensor_model_parallel_size * cfg.model.context_parallel_size
    return counted * sharing / (tokens * flops_per_token(cfg))


def memory_error(cfg, result):
    """The memory model's peak over the rehearsed one, less 1, on the rehearsed rank where they differ most."""
    predicted = estimate_memory(cfg).ranks
    return max((predicted[rank.pipeline_stage].allocated_gib / rank.peak_gib - 1 for rank in result.ranks), key=abs)


def shortened(line, microbatches=2):
    """Resolve a command line, with few microbatches and graph warm-up steps."""
    resolution = resolved(line)
    cfg = resolution.config
    cfg.train.global_batch_size = microbatches * cfg.train.micro_batch_size * data_parallel_size(cfg)
    cfg.model.cuda_graph_warmup_steps = 2 if cfg.model.moe_paged_stash else 1
    return resolution


def rehearsed(resolution, **options):
    """Rehearse every pipeline stage, which must succeed."""
    result = rehearse(resolution, every_stage(resolution.config), **options)
    assert result.ok, "\n".join(error.traceback or error.message for error in result.errors)
    return result
