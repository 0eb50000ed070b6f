"""The work of each kind of layer for one microbatch, with what is recomputed, captured in a graph or offloaded."""

from perf_recipes.config import expert_tensor_parallel_size, padded_vocab_size
from perf_recipes.config.layers import mamba_heads
from perf_recipes.memory.weights import mamba_widths
from perf_recipes.plan.kernels import Kernels
from perf_recipes.plan.work import Work, total

Modules = dict[str, Work]
"""A layer's parts, under the names by which they are recomputed."""

_RECOMPUTED = {
    "mlp": ("mlp",),
    "moe": ("router", "dispatch", "experts", "moe_act", "shared_experts"),
}
_CHECKPOINT = Work(launches=10.0)
"""The host's work around a recomputed module: saving and restoring random states, and a nested backward pass."""
_IN_ROUTER_GRAPH = ("layernorm", "router", "shared_experts")


def layer_work(kernels: Kernels, symbol: str, windowed: bool = False) -> Work:
    """One layer of a hybrid, or half a transformer's."""
    model = kernels.cfg.model
    if symbol == "*":
        scope, modules = "attn", _attention(kernels, windowed)
    else:
        scope, build = {"M": ("mamba", _mamba), "-": ("mlp", _dense), "E": ("moe", _moe)}[symbol]
        modules = build(kernels)
    stream = kernels.own_tokens * model.hidden_size
    modules["layernorm"] = kernels.elementwise(stream, 5, 3)
    modules["residual"] = kernels.elementwise(stream, 6 + 3 * bool(model.hidden_dropout) + model.add_bias_linear)
    if model.recompute_granularity == "selective":
        chosen = ["core_attn"] if model.recompute_modules is None else model.recompute_modules
        for name in modules.keys() & {name for each in chosen for name in _RECOMPUTED.get(each, (each,))}:
            modules[name].add(modules[name].forward()).add(_CHECKPOINT)
    if model.cuda_graph_impl not in ("local", "transformer_engine"):
        return total(modules.values())
    if not model.cuda_graph_modules or scope in model.cuda_graph_modules:
        return total(modules.values()).captured()
    if symbol == "E" and "moe_router" in model.cuda_graph_modules:
        modules["graph"] = total(modules.pop(name) for name in _IN_ROUTER_GRAPH if name in modules).captured()
    return total(modules.values())


def embedding_work(kernels: Kernels) -> Work:
    """The lookup, and a gradient as large as the table."""
    hidden = kernels.cfg.model.hidden_size
    table = padded_vocab_size(kernels.cfg) * hidden / kernels.tp
    return kernels.elementwise(4 * kernels.tokens * hidden + 4 * table, 1, 10).add(kernels.tensor_parallel(), 0.5)


def loss_work(kernels: Kernels) -> Work:
    """The head and the cross-entropy, which unless fused works on an FP32 copy of the logits."""
    model, words = kernels.cfg.model, padded_vocab_size(kernels.cfg) / kernels.tp
    passes = (5 if model.cross_entropy_fusion_impl == "te" else 14) if model.cross_entropy_loss_fusion else 26
    work = kernels.linear("output_layer", kernels.tokens, model.hidden_size, words)
    return work.add(kernels.elementwise(kernels.tokens * words, passes, 25)).add(kernels.tensor_parallel(), 0.5)


def mtp_join_work(kernels: Kernels) -> Work:
    """What joins a multi-token prediction depth to the one before: an embedding, three norms and a projection."""
    hidden = kernels.cfg.model.hidden_size
    work = kernels.linear("eh_proj", kernels.tokens, 2 * hidden, hidden / kernels.tp).add(embedding_work(kernels))
    return work.add(kernels.elementwise(kernels.own_tokens * hidden, 23, 20)).add(kernels.tensor_parallel())


def offloaded_values(kernels: Kernels, symbol: str, whole: bool) -> float:
    """What a layer sends to the host: all that it keeps, or the inputs of `model.offload_modules`."""
    model, tokens = kernels.cfg.model, kernels.tokens / kernels.tp
    stream, gated = kernels.own_tokens * model.hidden_size, 1 + model.gated_linear_unit
    if symbol == "*":
        heads = tokens * model.num_attention_heads * model.kv_channels
        keys = 2 * tokens * model.num_query_groups * model.kv_channels
        kept = {"attn_norm": stream, "qkv_linear": stream, "core_attn": heads + keys, "attn_proj": heads}
    elif symbol == "E":
        rows = tokens * model.moe_router_topk
        entering = rows * (model.moe_latent_size or model.hidden_size)
        inner = rows * gated * (model.moe_ffn_hidden_size or model.ffn_hidden_size)
        kept = {"mlp_norm": stream, "expert_fc1": entering, "moe_act": inner}
        kept |= {} if whole else {"fused_group_mlp": entering + inner}
    elif symbol == "-":
        kept = {"mlp_norm": stream, "mlp": stream + tokens * (gated + 1) * model.ffn_hidden_size}
    else:
        kept = {"mamba": 2 * stream + 4 * tokens * mamba_heads(kernels.cfg) * model.mamba_head_dim}
    return sum(values for name, values in kept.items() if whole or name in (model.offload_modules or ()))


def _attention(kernels: Kernels, windowed: bool) -> Modules:
    model, tokens = kernels.cfg.model, kernels.tokens
    hidden, heads = model.hidden_size, model.num_attention_heads / kernels.tp
    groups = max(model.num_query_groups / kernels.tp, 1)
    rotation = 0 if model.position_embedding_type == "none" else 4 if model.apply_rope_fusion else 16
    if model.multi_latent_attention:
        key, value = model.qk_head_dim + model.qk_pos_emb_head_dim, model.v_head_dim
        latent = (model.q_lora_rank or 0) + model.kv_lora_rank + model.qk_pos_emb_head_dim
        entering = kernels.linear("self_attention.linear_kv_down_proj", kernels.own_tokens, hidden, latent)
        entering.add(kernels.elementwise(kernels.own_tokens * latent, 9, 15))
        rising = kernels.linear("self_attention.linear_q_up_proj", tokens, model.q_lora_rank or hidden, heads * key)
        unfolded = heads * (model.qk_head_dim + value)
        rising.add(kernels.linear("self_attention.linear_kv_up_proj", tokens, model.kv_lora_rank, unfolded))
        rising.add(kernels.elementwise(tokens * heads * (2 * key + value), 4 if model.apply_rope_fusion else 8, 8))
    else:
        key = value = model.kv_channels
        entering = kernels.linear("self_attention.linear_qkv", tokens, hidden, (heads + 2 * groups) * key)
        norms, rising = model.qk_layernorm, Work()
        entering.add(kernels.elementwise(tokens * (heads + groups) * key, 2 + rotation + 7 * norms, 6 + 6 * norms))
    leaving = kernels.linear("self_attention.linear_proj", tokens, heads * value, hidden)
    core = _core_attention(kernels, heads, key + value, windowed)
    core.add(_context_exchange(kernels, tokens * (key + value) * kernels.value_bytes, heads, groups))
    projections = total([entering, leaving, kernels.tensor_parallel()])
    return {"projections": projections, "mla_up_proj": rising, "core_attn": core}


def _core_attention(kernels: Kernels, heads: float, widths: int, windowed: bool) -> Work:
    model, rate = kernels.cfg.model, kernels.hardware.bf16
    queries, length = kernels.tokens * heads, model.seq_length
    if model.attention_backend in ("unfused", "local"):  # Every score is computed, masked or not, and kept in memory.
        work = kernels.elementwise(queries * length, 11 + 5 * bool(model.attention_dropout), 14, "scores")
        work["matmul.bf16"] = 6 * queries * length * widths / rate
        return work
    tile = 128  # Masked parts of the tiles at the edges are computed too.
    seen = min(model.window_size[0] + 2 * tile, length / 2) if windowed and model.window_size else length / 2 + tile
    quantized = kernels.cfg.mixed_precision.fp8_dot_product_attention and kernels.precision != "bf16"
    work = kernels.elementwise(queries * widths, 5, 8 if quantized else 5)
    work["attention.fp8" if quantized else "attention"] = 7 * queries * seen * widths / rate  # Backward redoes a part.
    work["launches"] += 10
    work["softmax"] = queries * seen / rate
    return work


def _context_exchange(kernels: Kernels, head_bytes: float, heads: float, groups: float) -> Work:
    """All-to-all trades sequence for heads, in the open. A ring passes keys and values on, behind the attention."""
    ranks = kernels.cfg.model.context_parallel_size
    if ranks == 1:
        return Work()
    if kernels.cfg.get("model.cp_comm_type") == "a2a":
        work = kernels.links.all_to_all("cp", ranks, kernels.tp, head_bytes * (heads + groups) / 4, 8)
        return work.add(kernels.elementwise(head_bytes * (heads + groups) / kernels.value_bytes, 8, 24))
    work = kernels.links.neighbour("cp", ranks, kernels.tp, head_bytes * groups, 3 * (ranks - 1))
    merged = head_bytes * heads / kernels.value_bytes  # Each step's output and gradients join those before.
    return work.add(kernels.elementwise(merged, 5 * ranks, 16 * ranks))


def _activation(kernels: Kernels, values: float, fused: bool) -> Work:
    passes = (8 if fused else 14) if kernels.cfg.model.gated_linear_unit else (5 if fused else 9)
    return kernels.elementwise(values, passes, 2 if fused else 5)


def _mlp(kernels: Kernels, name: str, width: int) -> Work:
    model, inner = kernels.cfg.model, width / kernels.tp
    work = kernels.linear(
        f"{name}.linear_fc1", kernels.tokens, model.hidden_size, inner * (1 + model.gated_linear_unit)
    )
    work.add(kernels.linear(f"{name}.linear_fc2", kernels.tokens, inner, model.hidden_size))
    fused = model.bias_activation_fusion or model.activation_func == "squared_relu"  # which is compiled
    return work.add(_activation(kernels, kernels.tokens * inner, fused)).add(kernels.tensor_parallel())


def _dense(kernels: Kernels) -> Modules:
    return {"mlp": _mlp(kernels, "mlp", kernels.cfg.model.ffn_hidden_size)}


def _moe(kernels: Kernels) -> Modules:
    cfg, model, tokens = kernels.cfg, kernels.cfg.model, kernels.own_tokens
    count, split = model.num_moe_experts or 1, expert_tensor_parallel_size(cfg)
    width, inner = model.moe_latent_size or model.hidden_size, (model.moe_ffn_hidden_size or model.ffn_hidden_size)
    padded = cfg.get("model.moe_pad_expert_input_to_capacity") and cfg.get("model.moe_expert_capacity_factor")
    rows, local = tokens * model.moe_router_topk * split * (padded or 1), count // model.expert_model_parallel_size

    router = kernels.elementwise(
        tokens * count, 30 if model.moe_router_fusion else 90, 20 if model.moe_router_fusion else 50
    )
    router.add(kernels.elementwise(tokens * model.hidden_size, 6, 3))
    router["matmul.bf16"] += 6 * tokens * model.hidden_size * count / kernels.hardware.bf16
    if model.moe_latent_size:
        router.add(kernels.linear("mlp.fc1_latent_proj", tokens, model.hidden_size, width), 2)

    flex = model.moe_token_dispatcher_type == "flex"
    sorts = (1 if flex else 2) * (1 if model.moe_permute_fusion else 3)  # by rank, then again by expert
    dispatch = kernels.elementwise(rows * width, 8 * sorts, 20 * sorts, "routing")
    dispatch.add(kernels.links.token_exchange(tokens * width * kernels.value_bytes))
    dispatch["host_reads"] = float(not padded and model.moe_expert_rank_capacity_factor is None)

    experts = kernels.grouped(
        "mlp.experts.linear_fc1", rows, width, inner / split * (1 + model.gated_linear_unit), local
    )
    experts.add(kernels.grouped("mlp.experts.linear_fc2", rows, inner / split, width, local))
    modules = {"router": router, "dispatch": dispatch, "experts": experts}
    if not model.use_transformer_engine_op_fuser:
        fused = model.bias_activation_fusion or model.use_fused_weighted_squared_relu
        modules["moe_act"] = _activation(kernels, rows * inner / split, fused)
    if model.add_bias_linear:  # It is scaled by each token's routing weight, in FP32, and its gradient summed.
        experts.add(
            kernels.elementwise(
                rows * (width + 2 * inner), 6 if model.use_transformer_engine_op_fuser else 8, 6, "expert_bias"
            )
        )
    if model.moe_shared_expert_intermediate_size:
        modules["shared_experts"] = _mlp(kernels, "mlp.shared_experts", model.moe_shared_expert_intermediate_size)
    return modules


def _mamba(kernels: Kernels) -> Modules:
    model, tokens = kernels.cfg.model, kernels.tokens
    inner, entering = mamba_widths(kernels.cfg)
    work = kernels.linear("mixer.in_proj", tokens, model.hidden_size, entering)
    work.add(kernels.linear("mixer.out_proj", tokens, inner, model.hidden_size)).add(kernels.tensor_parallel())
    work.add(kernels.elementwise(tokens * inner, 40 + 16 * model.mamba_state_dim / 128, 50, "scan"))
    traded = tokens * (entering + inner) * kernels.value_bytes
    return {"mamba": work.add(kernels.links.all_to_all("cp", model.context_parallel_size, kernels.tp, traded / 6, 12))}
