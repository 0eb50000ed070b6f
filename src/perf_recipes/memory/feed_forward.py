"""What dense MLPs and mixtures of experts keep for the backward pass. Tokens are spread evenly over the experts."""

import math

from perf_recipes.config import expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EXPERT_ROWS
from perf_recipes.memory.formats import MXFP8, NVFP4, Format
from perf_recipes.memory.mixers import residual
from perf_recipes.memory.site import Held, Site

_FP32 = 4


def dense(site: Site) -> Held:
    """The norm and the MLP."""
    model = site.cfg.model
    normed = site.own_tokens * model.hidden_size * site.format("mlp.linear_fc1").one_way
    inside, work = _mlp(site, model.ffn_hidden_size, site.format("mlp.linear_fc2"))
    inside += normed
    if "mlp" in site.recomputed:
        inside, work = 0, work + inside
    kept = residual(site) + inside
    return Held(graphed=kept, graph_work=work, graph_only=site.hidden) if site.is_graphed("mlp") else Held(kept, work)


def mixture(site: Site) -> Held:
    """The norm, the router and the shared experts, which have fixed shapes, and the routed experts."""
    model, number = site.cfg.model, site.plain.one_way
    routed = _routed(site)
    normed = site.hidden * ("layernorm" not in site.recomputed)
    fixed = site.own_tokens * (model.num_moe_experts or 0) * (2 * _FP32 + 1)  # Scores, scores to balance, choices.
    shared, work = 0.0, 2 * site.hidden
    if width := model.moe_shared_expert_intermediate_size:
        shared, work = _mlp(site, width, site.format("mlp.shared_experts.linear_fc2"))
        if "shared_experts" in site.recomputed:
            shared, work = 0, work + shared
    if model.moe_latent_size:
        down, up = site.format("mlp.fc1_latent_proj"), site.format("mlp.fc2_latent_proj")
        fixed += site.own_tokens * model.hidden_size * down.one_way * down.is_quantized
        routed = routed._replace(kept=routed.kept + site.own_tokens * model.moe_latent_size * up.one_way)
    kept = residual(site, "mlp_norm") + normed
    if "moe" in site.recomputed:
        return Held(kept, fixed + shared + routed.kept + routed.stashed + routed.work)
    kept += fixed + shared
    outputs = site.hidden * bool(width) + site.own_tokens * (model.moe_latent_size or 0) * number
    if site.is_graphed("moe"):
        return Held(0, 0, kept + routed.kept, routed.work, routed.stashed, site.hidden)
    if site.is_graphed("moe_router"):
        return routed._replace(graphed=kept, graph_work=work, graph_only=outputs)
    if site.cfg.comm_overlap.overlap_moe_expert_parallel_comm:
        kept += outputs  # The schedule cuts the layer into nodes, and holds what passes between them.
    return routed._replace(kept=kept + routed.kept, work=max(work, routed.work))


def _mlp(site: Site, width: int, second: Format) -> tuple[float, float]:
    """The bytes kept between an MLP's two matmuls, and the gradients of both."""
    model, number = site.cfg.model, site.plain.one_way
    numbers, halves = site.tokens * width / model.tensor_model_parallel_size, 1 + model.gated_linear_unit
    kept = numbers * ((halves + _unfused_copies(site, model.bias_activation_fusion)) * number + second.one_way)
    return kept, numbers * (halves + 1) * number - numbers * second.one_way + 3 * site.hidden


def _unfused_copies(site: Site, is_fused: bool) -> int:
    """Tensors of the inner width that an activation written in plain operations keeps beside its input."""
    model = site.cfg.model
    if is_fused or not model.gated_linear_unit or site.cfg.target.backend == "portable":
        return 0
    return 2 + (model.activation_func_clamp_value is not None)


def _routed(site: Site) -> Held:
    """The experts' input, their first matmul's output and their activation's."""
    model, number, form = site.cfg.model, site.plain.one_way, site.format("mlp.experts.linear_fc1")
    even, rows = _rows(site)
    outer = model.moe_latent_size or model.hidden_size
    inner = (model.moe_ffn_hidden_size or model.ffn_hidden_size) / expert_tensor_parallel_size(site.cfg)
    first = inner * (1 + model.gated_linear_unit)
    uses_fuser = model.use_transformer_engine_op_fuser
    in_one_kernel = uses_fuser and form in (MXFP8, NVFP4)
    is_fused = uses_fuser or model.use_fused_weighted_squared_relu
    is_fused |= model.bias_activation_fusion and not model.moe_mlp_glu_interleave_size
    # Bytes in each row.
    inputs, middle = outer * form.one_way, first * number
    activated = inner * (form.one_way + (_unfused_copies(site, is_fused) + (not is_fused)) * number)
    if is_fused and not uses_fuser and model.activation_func == "quick_gelu" and model.activation_func_clamp_value:
        activated += middle  # It is clamped outside the fused function.
    work = (outer + first) * number + (outer + first) * form.both_ways * form.is_quantized
    if in_one_kernel:
        work += (outer - first) * number
    if model.moe_token_dispatcher_type != "flex":  # Tokens are copied to sort them, before each exchange and after it.
        work = max(work, (4 + form.is_quantized) * outer * number)
    if "moe_act" in site.recomputed and (not uses_fuser or (in_one_kernel and not model.gated_linear_unit)):
        activated, work = 0, work + activated
    by_rows = (inputs + activated) * (in_one_kernel and form == NVFP4)  # Kept both ways, and only one is stashed.
    gone = _offloaded(site, rows * outer, rows * first, rows * inner)
    moved = sum(size for size, is_gone in zip((inputs, middle, activated), gone, strict=True) if is_gone)
    kept = inputs + middle + activated - moved
    work += 2 * moved  # The last layer's stay, and the one before it is fetched meanwhile.
    if model.moe_paged_stash and (in_one_kernel or not uses_fuser):
        return Held(rows * by_rows, rows * (work + kept), stashed=even * kept)
    return Held(rows * (kept + by_rows), rows * work)


def _offloaded(site: Site, inputs: float, middle: float, activated: float) -> tuple[bool, ...]:
    """Which of the experts' three tensors, of these many numbers, go to the host."""
    model = site.cfg.model
    if model.use_transformer_engine_op_fuser:
        return tuple(site.offloads("fused_group_mlp", numbers) for numbers in (inputs, middle, activated))
    stays = model.moe_use_grouped_tensor and "moe_act" in site.offloaded  # The two form one group, without the input.
    return site.offloads("expert_fc1", inputs) and not stays, site.offloads("moe_act", middle), False


def _rows(site: Site) -> tuple[float, float]:
    """The tokens that reach a rank's experts, and the rows that hold them, with padding or a fixed budget."""
    model = site.cfg.model
    local = max((model.num_moe_experts or 0) / model.expert_model_parallel_size, 1)
    even = site.own_tokens * model.moe_router_topk * expert_tensor_parallel_size(site.cfg)
    if model.moe_expert_rank_capacity_factor:
        return even, even * model.moe_expert_rank_capacity_factor
    if site.cfg.get("model.moe_pad_expert_input_to_capacity"):
        even *= site.cfg.get("model.moe_expert_capacity_factor") or 1
    grouped = model.moe_use_grouped_tensor or model.use_transformer_engine_op_fuser
    multiple = (
        EXPERT_ROWS if grouped else {NVFP4: 128, MXFP8: 32}.get(site.matmuls, 16 if site.matmuls.is_quantized else 1)
    )
    return even, local * math.ceil(even / local / multiple) * multiple
