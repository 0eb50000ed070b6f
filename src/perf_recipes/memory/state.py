"""Weights, gradients and optimizer state, and the buffers whose size follows from the weights alone."""

from collections import Counter
from typing import NamedTuple

from perf_recipes.config import (
    ConfigContainer,
    data_parallel_size,
    expert_data_parallel_size,
    expert_tensor_parallel_size,
    padded_vocab_size,
)
from perf_recipes.config.arithmetic import weight_shards
from perf_recipes.config.counts import layer_parameters
from perf_recipes.memory.formats import MXFP8, Format, matmul_format, plain_format
from perf_recipes.memory.site import Chunk, Place, Site, chunks_by_rank, symbols_per_layer
from perf_recipes.memory.weights import Matrix, matrices

GIB = 2**30
STATE_SHARE = 0.6
"""Of a GPU, the most that state takes in a layout that is chosen for the user. The rest is for activations."""
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1}


class State(NamedTuple):
    """The bytes on one rank."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    buffers: float = 0
    """Quantized copies of weights, gathered weights and placeholders for gradients."""
    wide_gradients: float = 0
    """The FP32 copy of BF16 gradients that the optimizer's step works on."""
    casts: float = 0
    """The BF16 copy through which the step's new weights are quantized."""


def state_gib(cfg: ConfigContainer) -> float:
    """Weights, gradients and optimizer state on the fullest GPU."""
    model = StateModel(cfg)
    return max(sum(model.of(chunks)[:3]) for chunks in chunks_by_rank(cfg)) / GIB


class _Part(NamedTuple):
    """A layer or a table: the state of its dense and of its routed parameters, and what computing with it needs."""

    dense: State
    routed: State
    whole_weights: float
    whole_gradients: float
    shapes: frozenset[tuple[float, float]]


class StateModel:
    """Works out each kind of layer once, and adds them up for a rank."""

    def __init__(self, cfg: ConfigContainer) -> None:
        self._cfg, self._plain = cfg, plain_format(cfg)
        precision = cfg.mixed_precision
        self._stored = matmul_format(cfg) if precision.fp8_param_gather or precision.fp4_param_gather else None
        self._gradient = 4 if cfg.ddp.grad_reduce_in_fp32 else self._plain.one_way
        self._parts: dict[tuple[Place, str], _Part] = {}
        self._rates: dict[tuple[Format, bool, bool], State] = {}

    def of(self, chunks: list[Chunk]) -> State:
        """The state of a rank that holds these chunks."""
        cfg, counts = self._cfg, self._counts(chunks)
        parts = [(self._part(*key), count) for key, count in counts.items()]
        dense = [sum(part.dense[field] * count for part, count in parts) for field in range(len(State._fields))]
        routed = [sum(part.routed[field] * count for part, count in parts) for field in range(len(State._fields))]
        total = State(*map(sum, zip(dense, routed, strict=True)))
        layers = [self._part(*key) for key in counts if key[1] in "M*-E"]
        buffers = total.buffers + self._gathered(layers, counts["edge", "embedding"] + counts["edge", "output"])
        if cfg.model.gradient_accumulation_fusion and cfg.target.backend != "portable":
            # Autograd must be handed some gradient, so one unused tensor of each shape is kept for it.
            shapes = frozenset().union(*(part.shapes for part, _ in parts))
            buffers += self._plain.one_way * sum(outputs * inputs for outputs, inputs in shapes)
        # The experts have an optimizer of their own, which steps after the other.
        return total._replace(buffers=buffers, casts=max(dense[-1], routed[-1]))

    def _counts(self, chunks: list[Chunk]) -> Counter[tuple[Place, str]]:
        model, counts = self._cfg.model, Counter[tuple[Place, str]]()
        depths = 1 if model.mtp_use_repeated_layer else model.mtp_num_layers or 0
        for chunk in chunks:
            for place, symbols in chunk.runs:
                for kind in set(symbols):
                    counts[place, kind] += symbols.count(kind)
            for kind in (*chunk.mtp, "join") if chunk.mtp else ():
                counts["mtp", kind] += depths
        has_loss = any(chunk.has_loss for chunk in chunks)
        embeds = any(chunk.has_embedding or chunk.mtp for chunk in chunks)  # MTP embeds the next tokens itself.
        counts["edge", "output"] += has_loss
        counts["edge", "embedding"] += embeds and not (has_loss and model.share_embeddings_and_output_weights)
        return +counts

    def _gathered(self, layers: list[_Part], tables: int) -> float:
        """Sharded weights are gathered for the layer that runs and the next, and so are their gradients."""
        cfg = self._cfg
        if not (cfg.ddp.use_megatron_fsdp or weight_shards(cfg) > 1) or not layers:
            return 0
        unit = sorted(part.whole_weights + part.whole_gradients for part in layers)[-symbols_per_layer(cfg) :]
        return 2 * sum(unit) + tables * self._part("edge", "embedding").whole_weights

    def _part(self, place: Place, kind: str) -> _Part:
        if (place, kind) not in self._parts:
            self._parts[place, kind] = self._build(Site.of(self._cfg, place), kind)
        return self._parts[place, kind]

    def _build(self, site: Site, kind: str) -> _Part:
        cfg, plain = self._cfg, self._plain
        hidden, split = cfg.model.hidden_size, cfg.model.tensor_model_parallel_size
        if kind in ("embedding", "output"):
            found, small = [Matrix("output_layer", padded_vocab_size(cfg) / split, hidden)], 0.0
        elif kind == "join":
            found, small = [Matrix("eh_proj", hidden / split, 2 * hidden)], 3.0 * hidden
        else:
            found = matrices(cfg, kind)
            whole = sum(each.size * each.ranks for each in found if ".experts." not in each.module)
            small = layer_parameters(cfg, kind)[0] - whole
        sized = [(small, plain, False)]
        sized += [(each.size, site.format(each.module), ".experts." in each.module) for each in found]
        if kind == "output" and cfg.model.fp8_output_proj:
            sized[1] = (found[0].size, matmul_format(cfg), False)
        totals = {False: [0.0] * len(State._fields), True: [0.0] * len(State._fields)}
        for size, form, is_routed in sized:
            rate = self._rate(form, form == self._stored and kind != "output", is_routed)
            totals[is_routed] = [total + size * each for total, each in zip(totals[is_routed], rate, strict=True)]
        return _Part(
            State(*totals[False]),
            State(*totals[True]),
            sum(size * (form.both_ways if form == self._stored else plain.one_way) for size, form, _ in sized),
            sum(size for size, _, _ in sized) * self._gradient,
            frozenset((each.outputs, each.inputs) for each in found if kind != "embedding"),
        )

    def _rate(self, form: Format, is_stored: bool, is_routed: bool) -> State:
        key = form, is_stored and form.is_quantized, is_routed
        if key not in self._rates:
            self._rates[key] = self._bytes_each(*key)
        return self._rates[key]

    def _bytes_each(self, form: Format, is_stored: bool, is_routed: bool) -> State:
        """For one parameter of a rank's matrices. It `is_stored` quantized, or else cast once in each step."""
        cfg, plain = self._cfg, self._plain.one_way
        weight = form.both_ways if is_stored else plain
        cached = form.both_ways if form.is_quantized and not is_stored else 0
        via_gradients = cfg.mixed_precision.reuse_grad_buf_for_mxfp8_param_ag
        if is_stored and form == MXFP8 and not via_gradients and not cfg.ddp.use_megatron_fsdp:
            weight += plain  # It is gathered in BF16.
        optimizer, wide = _optimizer_bytes(cfg, self._gradient)
        weights, gradients, states = _sharers(cfg, is_routed)
        casts = plain if is_stored and not via_gradients else 0
        return State(
            weight / weights,
            self._gradient / gradients,
            optimizer / states,
            cached / weights,
            wide / states,
            casts / states,
        )


def _optimizer_bytes(cfg: ConfigContainer, gradient: float) -> tuple[float, float]:
    """For one parameter of the optimizer's shard: its lasting state, and the gradient's copy during a step."""
    precision, optimizer = cfg.mixed_precision, cfg.optimizer
    main = _BYTES[optimizer.main_params_dtype] if precision.bf16 else 0
    on_host = cfg.get("optimizer.optimizer_offload_fraction") if cfg.get("optimizer.optimizer_cpu_offload") else 0
    is_quantized = bool(precision.fp4 or (precision.fp8 and precision.fp8_recipe != "delayed"))
    owns_weights = optimizer.use_precision_aware_optimizer and (main != 4 or not is_quantized or bool(on_host))
    if owns_weights and main == 4 and cfg.get("optimizer.store_param_remainders") and not cfg.ddp.use_megatron_fsdp:
        main = 2  # Only the 16 bits that the BF16 weight lacks.
    moments = _BYTES[optimizer.exp_avg_dtype] + _BYTES[optimizer.exp_avg_sq_dtype]
    lasting = main + (moments if optimizer.optimizer == "adam" else 4)
    reads_narrow = owns_weights or (cfg.ddp.use_megatron_fsdp and optimizer.use_precision_aware_optimizer)
    return lasting * (1 - on_host), 0 if reads_narrow or gradient == 4 else 4


def _sharers(cfg: ConfigContainer, is_routed: bool) -> tuple[int, int, int]:
    """Among how many ranks a rank's weights, its gradients and its optimizer state are sharded."""
    if is_routed:
        split = expert_tensor_parallel_size(cfg)
        shards = max((cfg.get("model.expert_tensor_parallel_num_weight_shards") or split) // split, 1)
        replicas = max(expert_data_parallel_size(cfg), shards)
    else:
        shards = weight_shards(cfg)
        replicas = max(data_parallel_size(cfg) * cfg.model.context_parallel_size, shards)
    within = max(replicas // cfg.get("ddp.num_distributed_optimizer_instances"), shards)
    if not cfg.ddp.use_megatron_fsdp:
        return shards, shards, within if cfg.optimizer.use_distributed_optimizer else shards
    strategy = (is_routed and cfg.get("ddp.expert_data_parallel_sharding_strategy")) or (
        cfg.ddp.data_parallel_sharding_strategy
    )
    across = replicas if cfg.get("ddp.outer_dp_sharding_strategy") == "optim" else within
    return (
        within if "params" in strategy else 1,
        within if "grads" in strategy else 1,
        across if "optim" in strategy else 1,
    )
