"""Every section but `model`. Section and key names are Megatron-Bridge's, so that its override strings carry over."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from perf_recipes.config.gpus import GpuName
from perf_recipes.config.section import MegatronSection, Section
from perf_recipes.config.values import Count, DType, Fraction, NonNegative, Range, Size

Backend = Literal["nvidia", "portable"]
Sharding = Literal["no_shard", "optim", "optim_grads", "optim_grads_params"]


@dataclass(slots=True, kw_only=True)
class TargetConfig(Section):
    """What the config is meant to run on."""

    NAME = "target"

    recipe: str | None = None
    """The recipe that it started from, without `_config`."""
    gpu: GpuName | None = None
    num_gpus: Size = 1
    """The world size."""
    gpus_per_node: Size = 1
    backend: Backend | None = None
    """Whose kernels to use. Until one is chosen, the config is resolved as for NVIDIA's."""
    proxy: Literal["local", "cluster"] | None = None
    """Set when the model is a reduced stand-in: for one machine, or for fewer of the same GPUs."""
    mode: Literal["benchmark", "pretrain"] = "benchmark"
    """Whether the run is for its speed or for the model that it trains."""
    quantize: bool = False
    """Train the config's FP8 or FP4 precision on the portable backend too, which otherwise switches it off."""


@dataclass(slots=True, kw_only=True)
class TrainingConfig(Section):
    """The length of the run and the size of a step."""

    NAME = "train"

    train_iters: Size = 50
    train_samples: Size | None = None
    """The run's length in samples. `train_iters` follows it, as the steps that fit."""
    global_batch_size: Size = 1
    rampup_batch_size: list[Size] | None = None
    """[first batch, increment, samples in the ramp]: the batch rises evenly to `global_batch_size`."""
    micro_batch_size: Size = 1
    manual_gc: bool = True
    """Collect Python's garbage on the same steps on every rank, so that no rank waits for another's pause."""
    manual_gc_interval: Count = 100
    """Steps between collections; 0 for none."""
    eval_interval: Size | None = None
    """Steps between measurements of the validation loss; null for none."""
    eval_iters: Count = 10
    """Global batches in each measurement. Typing 0 turns evaluation off."""
    exit_duration_in_mins: NonNegative | None = None
    """Save and exit once the run has lasted this long."""
    exit_interval: Size | None = None
    """Save and exit after a step that is a multiple of this."""


@dataclass(slots=True, kw_only=True)
class OptimizerConfig(MegatronSection):
    """The optimizer. Any other field of Megatron-Core's `OptimizerConfig` can be set as well."""

    NAME = "optimizer"

    optimizer: Literal["adam", "sgd", "muon", "dist_muon"] = "adam"
    """Muon updates the layers' matrices and leaves the rest to Adam. `dist_muon` is Muon that is always sharded."""
    lr: NonNegative = 3e-4
    min_lr: NonNegative = 3e-5
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.95
    adam_eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.1
    """The schedule's `start_weight_decay` and `end_weight_decay` are what is applied; they follow a typed value."""
    clip_grad: NonNegative = 1.0
    use_distributed_optimizer: bool = True
    layer_wise_param_layout: Literal["compact", "padded"] = "compact"
    """Sharded Muon's buffers: gradients are all-reduced, or padded into equal shards and reduce-scattered."""
    overlap_param_gather_with_optimizer_step: bool = False
    use_precision_aware_optimizer: bool = False
    """Transformer Engine's Adam, which can keep its state in the narrower types below."""
    main_params_dtype: DType = "float32"
    main_grads_dtype: DType = "float32"
    exp_avg_dtype: DType = "float32"
    exp_avg_sq_dtype: DType = "float32"


@dataclass(slots=True, kw_only=True)
class SchedulerConfig(Section):
    """The learning-rate and weight-decay schedules. They count steps, unless any length is given in samples."""

    NAME = "scheduler"

    lr_warmup_init: NonNegative = 0.0
    lr_warmup_iters: Count = 10
    lr_decay_iters: Size = 50
    """The step at which the rate reaches `optimizer.min_lr`, counting the warm-up."""
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "cosine"
    lr_wsd_decay_iters: Size | None = None
    """Under WSD (warm-up, stable, decay), the length of the final decay."""
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "minus_sqrt"
    lr_warmup_samples: Count | None = None
    lr_decay_samples: Size | None = None
    lr_wsd_decay_samples: Size | None = None
    start_weight_decay: NonNegative = 0.033
    end_weight_decay: NonNegative = 0.033
    weight_decay_incr_style: Literal["constant", "linear", "cosine"] = "constant"


@dataclass(slots=True, kw_only=True)
class DistributedDataParallelConfig(MegatronSection):
    """Data parallelism. Any other field of Megatron-Core's class of this name can be set as well."""

    NAME = "ddp"

    grad_reduce_in_fp32: bool = False
    average_in_collective: bool = False
    bucket_size: Size | None = 128 * 1024 * 1024
    """Parameters in one gradient collective; null for Megatron-Core's choice."""
    align_param_gather: bool = False
    """Let the interleaved schedule start the parameter gathers, at the same point on every pipeline rank."""
    check_for_nan_in_grad: bool = False
    use_megatron_fsdp: bool = False
    data_parallel_sharding_strategy: Sharding = "no_shard"
    """What Megatron-FSDP shards."""
    fsdp_double_buffer: bool = False
    fsdp_manual_registration: bool = False
    suggested_communication_unit_size: Size | None = None
    nccl_ub: bool = False
    """Register the buffers with NCCL, so that collectives use fewer SMs."""


@dataclass(slots=True, kw_only=True)
class MixedPrecisionConfig(Section):
    """Number formats. The model's, the optimizer's and DDP's own spellings of these lead here."""

    NAME = "mixed_precision"

    bf16: bool = True
    """False trains in FP32."""
    fp8: Literal["e4m3", "hybrid"] | None = None
    fp8_recipe: Literal["tensorwise", "delayed", "mxfp8", "blockwise"] = "tensorwise"
    fp8_param_gather: bool = False
    """Keep and gather weights in FP8."""
    fp8_dot_product_attention: bool = False
    reuse_grad_buf_for_mxfp8_param_ag: bool = False
    fp4: Literal["e2m1"] | None = None
    fp4_recipe: Literal["nvfp4"] = "nvfp4"
    fp4_param_gather: bool = False
    first_last_layers_bf16: bool = False
    """Leave unquantized the number of layers at each end that the next two fields give."""
    num_layers_at_start_in_bf16: Count = 0
    num_layers_at_end_in_bf16: Count = 0


@dataclass(slots=True, kw_only=True)
class CommOverlapConfig(Section):
    """Which communication hides behind computation."""

    NAME = "comm_overlap"

    overlap_grad_reduce: bool = True
    overlap_param_gather: bool = True
    tp_comm_overlap: bool = False
    """Sequence parallelism's collectives, inside Transformer Engine's matmuls."""
    tp_comm_overlap_cfg: dict[str, dict[str, bool | int | str]] | None = None
    """Changes to Transformer Engine's settings for each overlap: {"proj_fprop": {"method": "pipeline"}}."""
    overlap_moe_expert_parallel_comm: bool = False
    """Combined 1F1B: one microbatch's token exchange runs during another's computation."""
    delay_wgrad_compute: bool = False
    """Put off weight gradients, to fill the gaps that combined 1F1B leaves."""


@dataclass(slots=True, kw_only=True)
class DatasetConfig(Section):
    """What to train on: synthetic tokens, UTF-8 text files read as bytes, or Megatron's indexed token files."""

    NAME = "dataset"

    kind: Literal["mock", "text", "indexed"] = "mock"
    mock_tokens: Literal["counting", "uniform"] = "counting"
    """Megatron-Core's mock documents, which count upward and can be learned; or random tokens, which cannot."""
    paths: list[str] = field(default_factory=list)
    """Text files; or, for indexed data, each pair's path without its .bin and .idx."""
    weights: list[NonNegative] | None = None
    """Each indexed file's share of the samples, in any unit; null for shares that follow their sizes."""
    split: str = "99,1,0"
    """The shares for training, validation and neither: of each indexed file's documents, or of the text."""
    path_to_cache: str | None = None
    """The folder for indexed data's sample order; null for one beside the first file."""
    reset_attention_mask: bool = False
    """A token sees only its own document, which ends with `tokenizer.eod_id`."""
    reset_position_ids: bool = False
    """Positions count from each document's start."""
    eod_mask_loss: bool = False
    """What follows an end-of-document token is left out of the loss."""


@dataclass(slots=True, kw_only=True)
class TokenizerConfig(Section):
    """The tokenizer that made indexed data. `model.vocab_size` is the vocabulary, whatever it says."""

    NAME = "tokenizer"

    tokenizer_type: Literal["NullTokenizer", "HuggingFaceTokenizer", "SentencePieceTokenizer"] | None = None
    tokenizer_model: str | None = None
    eod_id: Count | None = None
    """The end-of-document token; null for the one that indexed documents end with, or mock data's last id."""


@dataclass(slots=True, kw_only=True)
class LoggerConfig(Section):
    """The training log."""

    NAME = "logger"

    log_interval: Size = 1
    log_throughput: bool = False
    """Add TFLOP/s per GPU to each iteration line."""
    log_params_norm: bool = False
    """Add the L2 norm of all weights to each step's statistics."""
    timing_log_level: Literal[0, 1, 2] = 0
    """1 times the data, the passes and the optimizer of each step; 2 also times forward and backward apart."""
    tensorboard_dir: str | None = None
    wandb_project: str | None = None
    """Turns on Weights & Biases, which reads its key from the exported WANDB_API_KEY."""
    wandb_exp_name: str | None = None
    wandb_entity: str | None = None
    wandb_save_dir: str | None = None
    mlflow_experiment: str | None = None
    """Turns on MLflow."""
    mlflow_run_name: str | None = None
    mlflow_tracking_uri: str | None = None
    """Null for the exported MLFLOW_TRACKING_URI, or MLflow's own default."""
    mlflow_tags: dict[str, str] | None = None


@dataclass(slots=True, kw_only=True)
class CheckpointConfig(Section):
    """Saving, resuming, and the weights to start from."""

    NAME = "checkpoint"

    save_interval: Size | None = None
    """Steps between saves; the last step is saved too. Null for no saves."""
    save: str | None = None
    """The folder of this run's checkpoints; null for `checkpoints` in the run folder."""
    load: str | None = None
    """A folder of checkpoints to resume from, while `save` holds none."""
    most_recent_k: Literal[-1] | Size = 3
    """How many checkpoints to keep; -1 for all."""
    async_save: bool = True
    """Write while training goes on."""
    pretrained_checkpoint: str | None = None
    """Weights alone to start from: a Hugging Face folder or hub id, or a checkpoint."""
    ckpt_format: Literal["torch_dist"] = "torch_dist"
    """Megatron-Core's distributed format is the only one."""


@dataclass(slots=True, kw_only=True)
class ProfilingConfig(Section):
    """Traces and memory snapshots of a few steps."""

    NAME = "profiling"

    use_pytorch_profiler: bool = False
    use_nsys_profiler: bool = False
    """Mark the steps for Nsight Systems, under which the job must have been started."""
    profile_step_start: Count = 10
    """Profiling starts once this many steps are done."""
    profile_step_end: Size = 11
    """The last step that is profiled."""
    profile_ranks: list[Count] = field(default_factory=lambda: [0])
    record_memory_history: bool = False
    """Record the CUDA allocator's history, for a snapshot."""
    memory_snapshot_path: str | None = None
    """Null for a file in the run folder."""


@dataclass(slots=True, kw_only=True)
class RNGConfig(Section):
    """Random numbers."""

    NAME = "rng"

    seed: Annotated[int, Range(1, 2**31 - 1)] = 1234


@dataclass(slots=True, kw_only=True)
class DistributedInitConfig(Section):
    """Process groups."""

    NAME = "dist"

    distributed_timeout_minutes: Size = 10
    hang_timeout_seconds: Annotated[float, Range(1)] | None = None
    """A rank that makes no progress for this long ends the job; null for `distributed_timeout_minutes`."""
    high_priority_stream_groups: list[str] = field(default_factory=list)
    """Process groups, by Megatron-Core's names such as "ep", whose collectives go ahead of other kernels."""
    enable_megatron_core_experimental: bool = False
    """Megatron-Core's switch for experimental code, which fuses more of the token dispatch."""


@dataclass(slots=True, kw_only=True)
class RerunStateMachineConfig(Section):
    """Checks on results during the run."""

    NAME = "rerun_state_machine"

    check_for_nan_in_loss: bool = False
    """Read each microbatch's loss on the host, and stop at the first that is not finite."""
