"""Document masks need an end-of-document id, and kernels that take sequences of any length."""

from collections.abc import Iterator

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.arithmetic import CP
from perf_recipes.config.documents import ATTENTION, EOD_ID, LOSS, POSITIONS, masks
from perf_recipes.config.layers import has_compressed_attention
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.resolve.environment import FREE
from perf_recipes.resolve.needs import HOPPER

END_OF_DOCUMENT = Rule("end-of-document", "policy", forceable=False)
DOCUMENT_MASK = Rule("document-mask", "policy", forceable=False)

_MICRO, _PER_TOKEN = "train.micro_batch_size", "model.calculate_per_token_loss"
_FREE = f"env_vars.{FREE}"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Nothing is said of a config without masks."""
    if not (keys := masks(cfg)):
        return
    if (eod := cfg.tokenizer.eod_id) is None and cfg.dataset.kind == "text":
        message = (
            f"{setting(cfg, keys[0])} requires {EOD_ID} for text: the byte that ends a document. Try 10, a newline."
        )
        yield END_OF_DOCUMENT.error((EOD_ID, keys[0]), message, {EOD_ID: 10})
    elif eod is not None and eod >= (ids := 256 if cfg.dataset.kind == "text" else cfg.model.vocab_size):
        message = f"{setting(cfg, EOD_ID)} cannot occur in the data, whose ids are below {ids}. Use the tokenizer's id."
        yield END_OF_DOCUMENT.error((EOD_ID, "model.vocab_size"), message, {EOD_ID: None})
    if cfg.get(POSITIONS) and not cfg.get(ATTENTION):
        yield DOCUMENT_MASK.error(
            (POSITIONS, ATTENTION),
            f"{setting(cfg, POSITIONS)} has no effect alone: Megatron-Core restarts rotary positions only where "
            f"attention restarts. Add {ATTENTION}=true.",
            {ATTENTION: True},
        )
    if cfg.get(LOSS) and not cfg.get(_PER_TOKEN):
        yield DOCUMENT_MASK.warning(
            (LOSS, _PER_TOKEN),
            f"With {setting(cfg, LOSS)} and {setting(cfg, _PER_TOKEN)}, the gradient weights microbatches equally, "
            "however many tokens each has left. Set it to true to weight tokens equally, as the logged loss does.",
            {_PER_TOKEN: True},
        )
    for key, applies, off, why in _obstacles(cfg) if cfg.get(ATTENTION) else ():
        if applies:
            message = f"{setting(cfg, ATTENTION)} cannot run with {setting(cfg, key)}: {why}. Change one of the two."
            yield DOCUMENT_MASK.error((ATTENTION, key), message, {key: off})


def _obstacles(cfg: ConfigContainer) -> Iterator[tuple[str, object, object, str]]:
    """A key, whether it is in the way, the value at which it is not, and why."""
    model, nvidia = cfg.model, cfg.target.backend != "portable"
    variant = "model.experimental_attention_variant"
    yield variant, has_compressed_attention(cfg), None, "compressed attention is not built with document masks here"
    yield CP, cfg.get(CP) > 1, 1, "context parallelism would have to pad each document to split it"
    graphs = "model.cuda_graph_impl"
    yield graphs, cfg.get(graphs) != "none", "none", "CUDA graphs cannot replay a changing number of documents"
    fp8 = "mixed_precision.fp8_dot_product_attention"
    yield fp8, cfg.get(fp8), False, "FP8 attention does not take packed sequences"
    rope = "model.fused_single_qkv_rope"
    yield rope, cfg.get(rope), False, "that kernel does not take packed sequences"
    kernel = "model.attention_backend"
    unfused = nvidia and cfg.get(kernel) in ("local", "unfused")
    yield kernel, unfused, "auto", "packed sequences require fused or flash attention"
    # Its fallback pads every document to the full length, and builds each one's scores.
    capability = GPUS[cfg.target.gpu].compute_capability if cfg.target.gpu else None
    hopper = nvidia and capability == HOPPER and cfg.get(kernel) != "flash"
    why = "on Hopper, Transformer Engine turns off deterministic fused attention for packed sequences of a real size"
    if cfg.get(mode := "model.deterministic_mode"):
        yield mode, hopper, False, why
    else:
        yield _FREE, hopper and str(cfg.get(_FREE)) == "0", 1, why
    combined, why = "comm_overlap.overlap_moe_expert_parallel_comm", "combined 1F1B does not pack sequences for MTP"
    yield combined, cfg.get(combined) and model.mtp_num_layers, False, why
    per_sequence = model.num_moe_experts and "seq_aux_loss" in model.moe_router_load_balancing_type
    split = model.sequence_parallel and model.tensor_model_parallel_size > 1
    mixing = "sequence parallelism" if split else "combined 1F1B" if cfg.get(combined) else None
    why = f"under {mixing}, the router's seq_aux_loss would mix the sequences of a microbatch"
    yield _MICRO, per_sequence and mixing and cfg.get(_MICRO) > 1, 1, why
