"""What attention and Mamba layers keep for the backward pass. Each also keeps its input, for its norm."""

from perf_recipes.memory.formats import MXFP8
from perf_recipes.memory.site import Held, Site
from perf_recipes.memory.weights import mamba_widths

_FP32 = 4


def attention(site: Site) -> Held:
    """The norm, the projections and the attention between them."""
    model, number = site.cfg.model, site.plain.one_way
    heads = model.num_attention_heads / model.tensor_model_parallel_size
    if model.multi_latent_attention:
        query, value = heads * (model.qk_head_dim + model.qk_pos_emb_head_dim), heads * model.v_head_dim
        key, output, before = query, value, _latents(site)
    else:
        query = output = heads * model.kv_channels
        key = value = max(model.num_query_groups / model.tensor_model_parallel_size, 1) * model.kv_channels
        before = site.own_tokens * model.hidden_size * site.format("self_attention.linear_qkv").one_way
        before += site.tokens * (query + key) * number * model.qk_layernorm
    before *= not site.offloads("qkv_linear", site.hidden / number)
    if model.attention_backend in ("unfused", "local") and site.cfg.target.backend != "portable":
        inputs = site.tokens * (2 * query + output) * number  # Keys and values are repeated for each query head.
        inside, work = _score_matrices(site, heads)
    else:
        inputs = site.tokens * (query + key + value) * _operand_bytes(site)
        inside, work = site.tokens * heads * _FP32, 0
    result = site.tokens * output * number
    work += site.tokens * (query + key + value + output) * number + 2 * site.hidden
    if model.context_parallel_size > 1:
        inside += result * (site.cfg.get("model.cp_comm_type") == "a2a")  # As it was before the exchange back.
        work += inputs
    if "core_attn" in site.recomputed:
        inside, work = 0, work + inside + result
    if (model.multi_latent_attention and "mla_up_proj" in site.recomputed and not _is_fp8(site)) or site.offloads(
        "core_attn", site.tokens * query
    ):
        inputs, work = 0, work + inputs
    if site.offloads("attn_proj", site.tokens * output):
        result, work = 0, work + result
    kept = residual(site, "attn_norm") + before + inputs + inside + result
    if not site.is_graphed("attn"):
        return Held(kept, work)
    mask = site.tokens * model.seq_length if model.cuda_graph_impl == "transformer_engine" else 0
    return Held(graphed=kept, graph_work=work, graph_only=mask + _handed_on(site))


def mamba(site: Site) -> Held:
    """The first projection's output, and the scan's output before the gate, before the norm and after it."""
    model, number = site.cfg.model, site.plain.one_way
    inner, projected = mamba_widths(site.cfg)
    normed = site.own_tokens * model.hidden_size * site.format("mixer.in_proj").one_way
    widths = (projected + 2 * inner) * number + inner * site.format("mixer.out_proj").one_way
    kept = residual(site) + normed + site.tokens * widths
    work = site.tokens * (projected + inner) * number
    if not site.is_graphed("mamba"):
        return Held(kept, work)
    transposes = site.cfg.train.micro_batch_size > 1 and not model.sequence_parallel
    return Held(graphed=kept, graph_work=work, graph_only=site.hidden * transposes + _handed_on(site))


def residual(site: Site, norm: str = "") -> float:
    """A layer's input, and the mask of the dropout on its output."""
    numbers = site.own_tokens * site.cfg.model.hidden_size
    return site.hidden * (not site.offloads(norm, numbers)) + numbers * (site.cfg.model.hidden_dropout > 0)


def _handed_on(site: Site) -> float:
    """In a hybrid each layer is a graph of its own, and one graph's output is copied to the next one's input."""
    is_hybrid = site.cfg.model.hybrid_layer_pattern is not None
    return site.hidden * (is_hybrid and site.is_graphed("mlp", "moe", "moe_router"))


def _latents(site: Site) -> float:
    """The normed input, and the latent queries and keys before and after their norms."""
    model, form = site.cfg.model, site.format("self_attention.linear_kv_down_proj")
    normed = model.hidden_size * form.one_way
    if not model.mla_down_proj_fusion:  # Two projections, each of which quantizes it for itself.
        normed *= 0 if "layernorm" in site.recomputed else 1 + form.is_quantized
    latent = (model.q_lora_rank or 0) + model.kv_lora_rank
    each = site.plain.one_way + form.one_way * ("mla_up_proj" not in site.recomputed)
    return site.own_tokens * (normed + latent * each)


def _is_fp8(site: Site) -> bool:
    return site.cfg.mixed_precision.fp8_dot_product_attention and site.matmuls.is_quantized


def _operand_bytes(site: Site) -> float:
    """For each number of the queries, keys and values that a fused kernel keeps."""
    if not _is_fp8(site):
        return site.plain.one_way
    recipe = site.cfg.env_vars.get("NVTE_DPA_FP8_RECIPE")
    return MXFP8.both_ways if recipe == "MXFP8BlockScaling" or (recipe is None and site.matmuls == MXFP8) else 1


def _score_matrices(site: Site, heads: float) -> tuple[float, float]:
    """Unfused attention keeps the softmax's output and, under dropout, its mask and what it left."""
    model, number = site.cfg.model, site.plain.one_way
    scores = site.tokens * model.seq_length * heads
    return scores * (number + (1 + number) * (model.attention_dropout > 0)), 2 * scores * number
