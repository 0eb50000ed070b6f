"""All the work of one step: which pieces each pipeline stage runs, and what follows the last microbatch."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from perf_recipes.config import ConfigContainer, arithmetic
from perf_recipes.config.counts import layer_parameters
from perf_recipes.config.layers import decoder_symbols, mtp_symbols, symbols_per_layer, window_mask
from perf_recipes.config.placement import stages
from perf_recipes.plan import layers
from perf_recipes.plan.hardware import Hardware
from perf_recipes.plan.kernels import Kernels
from perf_recipes.plan.replicas import sharded_traffic, update_work
from perf_recipes.plan.work import Work, total
from perf_recipes.tuning import precision_of

EMBEDDING, LOSS, MTP, HANDOVER = "embedding", "loss", "mtp", "handover"
UNSOUND = {
    *("rank-grid", "batch-size", "experts-per-rank", "per-layer-list", "even-split", "layout", "layout-syntax"),
    *("hybrid-pattern", "hybrid-depth", "hybrid-stages", "hybrid-layout", "weight-shards", "optimizer-instances"),
}
"""The rules of `check` past which even `--force` leaves no work to count."""


class Piece(NamedTuple):
    """A layer, by its symbols and by how it is run; or one of the four other things that a stage may do."""

    kind: str
    windowed: bool = False
    unquantized: bool = False
    recomputed: bool = False
    offloaded: bool = False


@dataclass(frozen=True, slots=True)
class Workload:
    """Everything about a config that its step time depends on."""

    hardware: Hardware
    pieces: dict[Piece, Work]
    stages: list[Counter[Piece]]
    """In the order that a microbatch meets them."""
    update: Work
    """Once a step, on the rank with the most parameters."""
    ranks: int
    microbatches: int
    num_gpus: int
    overlapped: frozenset[str]
    """The kinds of communication that run beside computation."""


def workload_of(cfg: ConfigContainer, hardware: Hardware) -> Workload:
    """For a config that breaks none of the `UNSOUND` rules."""
    model, in_order, placed = cfg.model, layer_pieces(cfg), stages(cfg)
    ranks = model.pipeline_model_parallel_size
    redone = model.recompute_num_layers or 0 if model.recompute_method == "block" else model.num_layers
    redone *= model.recompute_granularity == "full"
    counted, held, tables = [], [""] * ranks, [0] * ranks
    for stage in placed:
        own = in_order[stage.layers.start : stage.layers.stop]
        count = Counter([piece._replace(recomputed=True) for piece in own[:redone]] + own[redone:])
        for kind, present in ((EMBEDDING, stage.has_embedding), (LOSS, stage.has_loss), (HANDOVER, ranks > 1)):
            if present:
                count[Piece(kind)] = 1
        if stage.has_mtp:
            count[Piece(MTP)] = model.mtp_num_layers or 0
            held[stage.rank] += mtp_symbols(cfg) * (1 if model.mtp_use_repeated_layer else count[Piece(MTP)])
        held[stage.rank] += stage.symbols
        tables[stage.rank] += stage.has_embedding + stage.has_loss
        counted.append(count)
    pieces = {piece: piece_work(cfg, hardware, piece) for piece in dict.fromkeys(p for c in counted for p in c)}
    holdings = dict.fromkeys(("".join(sorted(symbols)), count) for symbols, count in zip(held, tables, strict=True))
    fullest = max((_parameters(cfg, *holding) for holding in holdings), key=sum)
    microbatches = max(arithmetic.num_microbatches(cfg), 1)
    update = update_work(cfg, hardware, *fullest)
    return Workload(hardware, pieces, counted, update, ranks, microbatches, cfg.target.num_gpus, overlapped(cfg))


def overlapped(cfg: ConfigContainer) -> frozenset[str]:
    """The kinds of communication that the config hides, with data parallelism's two apart."""
    overlap = cfg.comm_overlap
    switches = {
        "tp": overlap.tp_comm_overlap,
        "cp": cfg.get("model.cp_comm_type") != "a2a",
        "ep": overlap.overlap_moe_expert_parallel_comm,
        "pp": cfg.model.overlap_p2p_comm,
        "reduce": overlap.overlap_grad_reduce,
        "gather": overlap.overlap_param_gather,
    }
    return frozenset(kind for kind, is_on in switches.items() if is_on)


def layer_pieces(cfg: ConfigContainer) -> list[Piece]:
    """The decoder's layers in order. Whether one is recomputed depends on its place in its stage."""
    model, precision, symbols = cfg.model, cfg.mixed_precision, decoder_symbols(cfg)
    width = symbols_per_layer(cfg)
    quantized = range(model.num_layers)
    if precision.first_last_layers_bf16:
        quantized = range(precision.num_layers_at_start_in_bf16, model.num_layers - precision.num_layers_at_end_in_bf16)
    offloaded = model.cpu_offloading_num_layers * model.cpu_offloading
    return [
        Piece(
            symbols[width * layer : width * (layer + 1)], bool(window), layer not in quantized, False, layer < offloaded
        )
        for layer, window in enumerate(window_mask(cfg))
    ]


def piece_work(cfg: ConfigContainer, hardware: Hardware, piece: Piece) -> Work:
    """For one microbatch, forward and backward."""
    model, plain = cfg.model, "bf16" if cfg.mixed_precision.bf16 else "fp32"
    kernels = Kernels(cfg, hardware, plain if piece.unquantized else precision_of(cfg))
    head = Kernels(cfg, hardware, precision_of(cfg) if model.fp8_output_proj else plain)
    if piece.kind == HANDOVER:
        ranks, sent = model.pipeline_model_parallel_size, kernels.own_tokens * model.hidden_size * kernels.value_bytes
        work = kernels.links.neighbour("pp", ranks, cfg.target.num_gpus // ranks, sent, 2)
        work["handovers"] = 1.0
    elif piece.kind in (EMBEDDING, LOSS):
        work = layers.embedding_work(kernels) if piece.kind == EMBEDDING else layers.loss_work(head)
        work.add(sharded_traffic(cfg, hardware, *_parameters(cfg, "", 1)))
    elif piece.kind == MTP:
        kernels.path = "mtp"
        work = _layer(kernels, Piece(mtp_symbols(cfg), recomputed=model.recompute_method == "uniform"))
        work.add(layers.mtp_join_work(kernels)).add(layers.loss_work(head))
    else:
        work = _layer(kernels, piece)
    if model.cuda_graph_impl == "full_iteration":
        work.update(launches=0.0, expert_launches=0.0, handovers=0.0)
    return work


def _layer(kernels: Kernels, piece: Piece) -> Work:
    cfg = kernels.cfg
    work = total(layers.layer_work(kernels, symbol, piece.windowed) for symbol in piece.kind)
    if piece.recomputed:
        work.add(work.forward())
    if piece.offloaded or cfg.model.fine_grained_activation_offloading:
        values = sum(layers.offloaded_values(kernels, symbol, piece.offloaded) for symbol in piece.kind)
        each = kernels.value_bytes if kernels.precision in ("bf16", "fp32") else 1.5  # Matmuls keep quantized inputs.
        work["offload"] = 2 * values * each / kernels.hardware.host_link
    if cfg.ddp.use_megatron_fsdp or arithmetic.weight_shards(cfg) > 1:
        work.add(sharded_traffic(cfg, kernels.hardware, *_parameters(cfg, piece.kind, 0)))
    return work


def _parameters(cfg: ConfigContainer, symbols: str, tables: int) -> tuple[float, float]:
    """One rank's part of these layers and embedding tables: outside the routed experts, and in them."""
    model = cfg.model
    dense, routed = layer_parameters(cfg, symbols)
    tables = min(tables, 1) if model.share_embeddings_and_output_weights else tables
    dense += tables * arithmetic.padded_vocab_size(cfg) * model.hidden_size
    splits = arithmetic.expert_tensor_parallel_size(cfg) * model.expert_model_parallel_size
    return dense / model.tensor_model_parallel_size, routed / splits
