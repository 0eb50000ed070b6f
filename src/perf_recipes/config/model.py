"""The `model` section. Names and meanings are those of Megatron-Core's `TransformerConfig` and model classes."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from perf_recipes.config.section import MegatronSection
from perf_recipes.config.values import Count, Fraction, NonNegative, Range, Size

MAX_LAYERS = 10_000
"""Far above any real model; it keeps a slip of the keyboard from building an enormous per-layer list."""

Activation = Literal["silu", "squared_relu", "gelu", "quick_gelu"]
BalancingLoss = Literal["aux_loss", "seq_aux_loss", "global_aux_loss", "sinkhorn", "none"]
Dispatcher = Literal["deepep", "deepepv2", "hybridep", "ncclep"]
GraphImpl = Literal["none", "local", "transformer_engine", "full_iteration"]
GraphModule = Literal["attn", "mlp", "moe", "moe_router", "moe_preprocess", "mamba", "full_iteration"]
OffloadModule = Literal[
    "attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act", "fused_group_mlp"
]
RecomputeModule = Literal[
    "core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts", "gdn", "gdn_norm_out", "mhc"
]


@dataclass(slots=True, kw_only=True)
class ModelConfig(MegatronSection):
    """The architecture, how it is split over GPUs, and which kernels run it.

    Any other field of `TransformerConfig` or `MLATransformerConfig` can be set as well.
    """

    NAME = "model"

    # Where the architecture comes from. Nothing is downloaded.
    hf_model_id: str | None = None
    hf_model_revision: str | None = None

    # Shape
    num_layers: Annotated[int, Range(1, MAX_LAYERS)] = 1
    hidden_size: Size = 1024
    ffn_hidden_size: Size = 4096
    """Width of a dense MLP."""
    seq_length: Size = 4096
    max_position_embeddings: Size | None = None
    """The context length of an exported model. Null for that of the model it started from, or else `seq_length`."""
    vocab_size: Size = 32000
    make_vocab_size_divisible_by: Size = 128
    should_pad_vocab: bool = True
    """Pad the embedding to a multiple of `make_vocab_size_divisible_by` times the tensor-parallel size."""
    share_embeddings_and_output_weights: bool = False
    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    layernorm_epsilon: NonNegative = 1e-5
    layernorm_zero_centered_gamma: bool = False
    """A norm stores its scale less one, so that weight decay pulls the scale towards one."""
    activation_func: Activation = "silu"
    gated_linear_unit: bool = True
    activation_func_clamp_value: float | None = None
    """Caps the gate, and bounds the linear half on both sides."""
    glu_linear_offset: float = 0.0
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    hidden_dropout: Fraction = 0.0
    init_method_std: NonNegative = 0.02

    # Attention
    num_attention_heads: Size = 8
    num_query_groups: Size = 8
    """Key-value heads. Latent attention has one for each query head."""
    kv_channels: Size = 128
    """Head size. Latent attention uses its own three sizes instead."""
    qk_layernorm: bool = False
    attention_output_gate: bool = False
    """Each head's output is scaled by a sigmoid gate, which the query projection makes too."""
    attention_dropout: Fraction = 0.0
    attention_softmax_in_fp32: bool = False
    softmax_type: Literal["vanilla", "off-by-one", "learnable"] = "vanilla"
    """The last two add a sink to each head's softmax: a logit of 0, or a learned one."""
    window_size: list[int] | None = None
    """How many tokens a query sees before and after itself: [127,0] is a causal window of 128."""
    window_attn_skip_freq: Size | list[Literal[0, 1]] | None = None
    """One entry for each layer, 1 for a window; or n, for full attention in every nth layer."""
    position_embedding_type: Literal["rope", "yarn", "none"] = "rope"
    rotary_base: Annotated[float, Range(1)] = 10000.0
    rotary_percent: Fraction = 1.0
    rope_scaling: bool = False
    """Llama 3.1's frequency scaling, by `rope_scaling_factor`."""
    rope_scaling_factor: NonNegative = 1.0

    # YaRN, for position_embedding_type="yarn". Latent attention has its own fields.
    yarn_rotary_scaling_factor: Annotated[float, Range(1)] = 1.0
    yarn_original_max_position_embeddings: Size | None = None
    yarn_beta_fast: NonNegative = 32.0
    yarn_beta_slow: NonNegative = 1.0
    yarn_mscale: float | None = None
    yarn_mscale_all_dim: float | None = None
    yarn_correction_range_round_to_int: bool = True

    # Latent attention
    multi_latent_attention: bool = False
    q_lora_rank: Size | None = 512
    kv_lora_rank: Size = 512
    qk_head_dim: Size = 128
    """The part of a query or key head that carries no position."""
    qk_pos_emb_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_type: Literal["yarn", "rope"] = "yarn"
    rotary_scaling_factor: NonNegative = 40.0
    original_max_position_embeddings: Size = 4096
    mscale_all_dim: float = 0.0

    # Other kinds of attention
    experimental_attention_variant: Literal["gated_delta_net", "gdn", "gdn2", "dsa", "dsv4_hybrid"] | None = None
    """The first two are one: a gated delta net, in the layers that `linear_attention_freq` names. The last is
    DeepSeek-V4's attention, in a hybrid's W, C and H layers."""
    linear_attention_freq: Size | list[Literal[0, 1]] | None = None
    """One entry for each layer, 1 for the gated delta net; or n, for ordinary attention in every nth layer."""
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    # Compressed attention, which also reads latent attention's q_lora_rank, v_head_dim, qk_pos_emb_head_dim and YaRN
    csa_window_size: Size = 128
    """How many of the latest tokens a query sees uncompressed, itself included."""
    csa_compress_rotary_base: Annotated[float, Range(1)] = 40000.0
    """Of the C and H layers, which alone use YaRN. W layers use `rotary_base`."""
    output_projection_groups: Size = 8
    output_projection_lora_rank: Size = 1024
    """Each group of heads is narrowed to this width before the output projection."""
    dsa_indexer_n_heads: Size | None = None
    dsa_indexer_head_dim: Size | None = None
    dsa_indexer_topk: Size | None = None
    """How many compressed keys a C layer's indexer chooses for each query."""
    dsa_indexer_loss_coeff: NonNegative | None = None
    """The weight of the loss that teaches the indexer what attention looks at. Nothing else trains it."""
    dsa_indexer_use_sparse_loss: bool = False
    """That loss covers only the chosen keys."""

    # Hyper-connections
    enable_mhc_connections: bool = False
    """Several residual streams, which each layer reads, writes and mixes by learned weights."""
    mhc_num_residual_streams: Size = 4
    mhc_sinkhorn_iterations: Size = 20
    mhc_norm_eps_inside_sqrt: bool = False
    """As in the released DeepSeek-V4. The fused kernels add it outside."""

    # Mixture of experts
    num_moe_experts: Size | None = None
    moe_layer_freq: Size | list[Literal[0, 1]] = 1
    """One entry for each layer, 1 for MoE and 0 for dense; or n, for MoE in every nth layer."""
    moe_ffn_hidden_size: Size | None = None
    moe_shared_expert_intermediate_size: Size | None = None
    moe_shared_expert_gate: bool = False
    """Scale the shared expert's output by a sigmoid of the token."""
    moe_latent_size: Size | None = None
    """Routed experts work at this width instead of `hidden_size`."""
    moe_router_topk: Size = 2
    moe_router_num_groups: Size | None = None
    moe_router_group_topk: Size | None = None
    """How many of the groups a token may draw its experts from."""
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: NonNegative | None = None
    moe_router_enable_expert_bias: bool = False
    moe_router_dtype: Literal["fp32", "fp64"] | None = None
    moe_router_load_balancing_type: BalancingLoss | list[BalancingLoss] = "aux_loss"
    moe_aux_loss_coeff: NonNegative | list[NonNegative] = 0.0
    moe_router_force_load_balancing: bool = False
    """Route at random. Benchmarks get the even load of a trained router, but the model learns no routing."""
    moe_num_hash_layers: Count = 0
    """The first so many MoE layers look up each token's experts by its id."""
    hash_moe_vocab_size: Size | None = None
    """The rows of that table. It follows `vocab_size`."""

    # Multi-token prediction
    mtp_num_layers: Annotated[int, Range(0, MAX_LAYERS)] | None = None
    mtp_loss_scaling_factor: NonNegative = 0.1
    mtp_use_repeated_layer: bool = False
    """All depths share one layer's weights."""
    mtp_hybrid_override_pattern: str | None = None
    """The layers of one depth in a hybrid model."""

    # Hybrid models
    hybrid_layer_pattern: str | None = None
    """A symbol for each layer: M Mamba-2, * attention, - dense MLP, E MoE; W windowed attention, and C and H with keys
    compressed 4 and 128 times besides. A | starts the next pipeline stage."""
    is_hybrid_model: bool = False
    mamba_num_heads: Size | None = None
    """Without it, the inner width is twice `hidden_size`."""
    mamba_head_dim: Size = 64
    mamba_state_dim: Size = 128
    mamba_num_groups: Size = 8

    # Parallelism
    tensor_model_parallel_size: Size = 1
    sequence_parallel: bool = False
    pipeline_model_parallel_size: Size = 1
    virtual_pipeline_model_parallel_size: Annotated[int, Range(1, 128)] | None = None
    """Model chunks on each pipeline rank, for the interleaved schedule."""
    pipeline_model_parallel_layout: str | None = None
    """E embedding, t decoder layer, m MTP layer, L loss, | next stage, *n repeat: "Et*4|(t*4|)*14tmL"."""
    overlap_p2p_comm: bool = False
    batch_p2p_comm: bool = False
    deallocate_pipeline_outputs: bool = True
    context_parallel_size: Size = 1
    expert_model_parallel_size: Size = 1
    expert_tensor_parallel_size: Size | None = None
    """Without it, experts are split like the other layers."""
    calculate_per_token_loss: bool = False

    # Expert dispatch
    moe_token_dispatcher_type: Literal["allgather", "alltoall", "flex"] = "alltoall"
    moe_flex_dispatcher_backend: Dispatcher | None = None
    moe_flex_dispatcher_num_sms: Size | None = None
    moe_hybridep_num_sms_preprocessing: Size = 108
    high_priority_a2a_comm_stream: bool = False
    moe_shared_expert_overlap: bool = False
    moe_expert_rank_capacity_factor: NonNegative | None = None
    """Gives each rank a fixed token budget, so that shapes are static and a whole iteration can be captured."""
    moe_paged_stash: bool = False
    """Keeps only the used part of that budget for the backward pass."""
    moe_paged_stash_buffer_size_factor_cuda: NonNegative = 1.1
    moe_paged_stash_buffer_size_factor_cpu: NonNegative = 0.0

    # Memory
    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_modules: list[RecomputeModule] | None = None
    """What selective recompute redoes."""
    recompute_method: Literal["uniform", "block"] | None = None
    recompute_num_layers: Size | None = None
    mhc_recompute_layer_num: Size | None = None
    """How many layers' hyper-connections are recomputed together; null for a whole stage's."""
    cpu_offloading: bool = False
    cpu_offloading_num_layers: Count = 0
    fine_grained_activation_offloading: bool = False
    offload_modules: list[OffloadModule] | None = field(default_factory=list)
    """Whose activations fine-grained offloading moves to the host."""
    init_model_with_meta_device: bool = False

    # Kernels
    attention_backend: Literal["auto", "flash", "fused", "unfused", "local"] = "auto"
    apply_rope_fusion: bool = False
    bias_activation_fusion: bool = False
    bias_dropout_fusion: bool = False
    masked_softmax_fusion: bool = False
    persist_layer_norm: bool = False
    gradient_accumulation_fusion: bool = False
    cross_entropy_loss_fusion: bool = False
    cross_entropy_fusion_impl: Literal["native", "te", "liger"] = "native"
    mla_down_proj_fusion: bool = False
    use_fused_mhc: bool = False
    moe_grouped_gemm: bool = True
    moe_use_grouped_tensor: bool = False
    moe_permute_fusion: bool = False
    moe_router_fusion: bool = False
    moe_router_padding_for_quantization: bool = False
    moe_mlp_glu_interleave_size: Size | None = None
    use_fused_weighted_squared_relu: bool = False
    use_transformer_engine_op_fuser: bool = False
    fp8_output_proj: bool = False
    """Quantize the LM head too."""
    quant_recipe: dict[str, Literal["bf16", "mxfp8"]] | None = None
    """Exceptions to `mixed_precision`: a glob over module paths, and its precision. The first match counts."""
    gtp_remat_nccl_ub: list[Literal["ag", "rs"]] | None = None
    """Under generalized tensor parallelism, which collectives use buffers registered with NCCL."""
    fp8_amax_history_len: Size = 1
    """Under delayed scaling, the steps that a scale looks back over."""
    fp8_amax_compute_algo: Literal["most_recent", "max"] = "most_recent"

    # CUDA graphs
    cuda_graph_impl: GraphImpl = "none"
    cuda_graph_modules: list[GraphModule] = field(default_factory=list)
    """The parts of each layer that per-layer graphs capture; empty for the whole layer."""
    cuda_graph_warmup_steps: Count = 3
    use_te_rng_tracker: bool = False
