"""Every rule's name, by kind. `docs/checks.md` says what each group is about."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMPOSSIBLE = _names("""
    rank-grid sequence-split weight-shards optimizer-instances batch-size microbatch-groups world-size
    layout layout-syntax even-split two-splits hybrid-pattern hybrid-stages per-layer-list
    heads-per-rank heads-per-group rotary-pairs mlp-width mtp-width mamba-groups yarn-length context-heads
    vocabulary-padding
    context-method no-experts experts-per-rank expert-width expert-bias-split router-topk router-bias router-top-one
    balancing-losses routing-groups routing-group-size quantization-alignment gpu-generation
    warmup-length schedule-order constant-decay wsd-length deterministic-environment deterministic-experts
    optimizer-graph fsdp-pipeline
    fp8-or-fp4 quantized-weights router-padding fp8-lm-head delayed-scaling bf16-edge-layers
    precision-aware-adam narrow-optimizer-state optimizer-offload step-overlap averaged-gradients bucket-size-or-count
    sequence-parallel-alone moe-sequence-parallel distributed-activations p2p-overlap-or-batch deferred-embedding
    activation-fusion residual-norm-fusion latent-attention-rope expert-bias-fusion
    combined-1f1b needs-combined-1f1b expert-padding dispatcher-needs-ranks dispatcher-capacity quantized-dispatch
    shared-expert-overlap grouped-tensor fused-experts interleaved-glu token-budget paged-stash
    full-recompute recompute-module layer-offload offloaded-layers module-offload
    graph-modules graph-recompute graph-dropout graph-offload
""")
"""Megatron-Core, Transformer Engine or a dispatcher raises on these, while building or in the first step."""

POLICY = _names("""
    input portable-backend whole-nodes hybrid-layout hybrid-depth causal-window routing-group-scores
    fused-routing-group-size token-budget-padding fsdp-layer-graphs memory static-memory
    deepep-on-racks experts-leave-nvlink tp-leaves-nvlink tp-overlap-leaves-nvlink racks
    typed-and-exported hybridep-ranks fsdp-connections graph-registration offload-environment hopper-connections
    attention-blocks sharded-adam
    quantized-needs-bf16 needs-quantization mxfp8-gather-buffer fsdp-registration fsdp-settings fsdp-meta-device
    fsdp-grouped-weights needs-distributed-optimizer precision-aware-bf16 optimizer-offload-fp8 step-overlap-pipeline
    sharded-weights tp-overlap deterministic interleaving-alone p2p-overlap latent-attention-only flex-backend
    recompute-unused offload-unused graph-scope graph-rng graph-host-read graph-step-overlap graph-warmup graph-dropless
    data-source data-files data-size data-repeats data-vocabulary pretrain-data forced-balance
    fsdp-checkpoints pretrain-unsaved run-paths evaluation profiling unused-setting uncounted idle-recompute
""")
"""These would be ignored, run wrongly or slowly, or fail only on the real hardware or at Megatron-LM's entry point."""

UNFORCEABLE = _names("world-size fsdp-checkpoints")
"""With these there is nothing to force: the run would report the wrong job, or not save."""
