"""What one microbatch makes a whole chunk of the model hold."""

from perf_recipes.config import padded_vocab_size
from perf_recipes.config.layers import symbols_per_layer
from perf_recipes.memory import feed_forward, mixers
from perf_recipes.memory.site import Chunk, Held, Place, Sites

_KINDS = {"*": mixers.attention, "M": mixers.mamba, "-": feed_forward.dense, "E": feed_forward.mixture}
_FP32 = 4


def in_sequence(first: Held, second: Held, times: float = 1) -> Held:
    """Both, the second `times` over. By the first one's backward pass, the second's tensors have been freed."""
    kept, graphed = times * second.kept, times * second.graphed
    return Held(
        first.kept + kept,
        max(first.work - kept, second.work),
        first.graphed + graphed,
        max(first.graph_work - graphed, second.graph_work),
        first.stashed + times * second.stashed,
        first.graph_only + times * second.graph_only,
    )


class ActivationModel:
    """Works out each kind of layer and of chunk once."""

    def __init__(self, sites: Sites) -> None:
        self._cfg, self._sites, self.site = sites.cfg, sites, sites["inner"]
        model = sites.cfg.model
        self._vocabulary = padded_vocab_size(sites.cfg) / model.tensor_model_parallel_size
        self._table = self._vocabulary * model.hidden_size * self.site.plain.one_way
        self._layers: dict[tuple[Place, str], Held] = {}
        self._chunks: dict[Chunk, Held] = {}

    def of(self, chunk: Chunk) -> Held:
        """From the chunk's input to its output or its loss."""
        if chunk not in self._chunks:
            self._chunks[chunk] = self._whole(chunk)
        return self._chunks[chunk]

    def combined_work(self, chunk: Chunk) -> float:
        """Under combined 1F1B, a layer's forward pass has run before another's backward pass frees anything.

        The backward pass has freed its logits by then, but its embedding's gradient comes after the next ones are made.
        """
        layers = [layer for (place, _), layer in self._layers.items() if place != "mtp"] or [Held()]
        kept = sorted(layer.kept for layer in layers)[-symbols_per_layer(self._cfg) :]
        together = sum(kept) + max(layer.work for layer in layers) - self.logits(chunk)
        return max(self.of(chunk).work, together, self._table * chunk.has_embedding)

    def logits(self, chunk: Chunk) -> float:
        """The part of what the chunk keeps that is logits. Only Transformer Engine's loss works on them in place."""
        model = self._cfg.model
        each = self.site.plain.one_way if self._loss_is_in_place() else _FP32
        numbers = self.site.tokens * self._vocabulary
        return chunk.has_loss * (1 + (model.mtp_num_layers or 0)) * numbers * each

    def _loss_is_in_place(self) -> bool:
        model = self._cfg.model
        is_fused = model.cross_entropy_loss_fusion and model.cross_entropy_fusion_impl != "native"
        return is_fused or self._cfg.target.backend == "portable"

    def _whole(self, chunk: Chunk) -> Held:
        model, site, table = self._cfg.model, self.site, self._table
        embedding = Held(work=table + site.tokens * model.hidden_size * site.plain.one_way)  # Its gradient is dense.
        held = in_sequence(embedding if chunk.has_embedding else Held(), self._decoder(chunk))
        depths = model.mtp_num_layers or 0
        if chunk.mtp:
            joined = site.own_tokens * 2 * model.hidden_size * self._sites["mtp"].format("eh_proj").one_way
            layers = self._run("mtp", chunk.mtp)
            if model.recompute_granularity == "full" and model.recompute_method == "uniform":
                layers = Held(0, layers.kept + layers.work)
            depth = in_sequence(embedding._replace(kept=3 * site.hidden + joined), layers)
            held = in_sequence(held, depth, depths)
        if chunk.has_loss:
            held = in_sequence(held, Held(2 * site.hidden + self.logits(chunk), self._loss_work()))
        return held

    def _loss_work(self) -> float:
        """The gradients around the output layer."""
        model, site = self._cfg.model, self.site
        logits = site.tokens * self._vocabulary
        work = site.tokens * model.hidden_size * site.plain.one_way + site.hidden * model.sequence_parallel
        work += self._table * (not model.gradient_accumulation_fusion)
        if model.fp8_output_proj:
            work += logits * site.matmuls.both_ways
        if not self._loss_is_in_place():  # The logits as they were made, or their gradient, beside the FP32 ones.
            work = max(work, logits * site.plain.one_way)
        last = max((layer.stashed for layer in self._layers.values()), default=0)  # It is needed next, so it stays.
        return work + last * (model.moe_expert_rank_capacity_factor or 1)

    def _decoder(self, chunk: Chunk) -> Held:
        """The chunk's first layers may be recomputed or offloaded whole."""
        model, width = self._cfg.model, symbols_per_layer(self._cfg)
        group, spared = 1, model.cpu_offloading_num_layers * model.cpu_offloading
        if is_full := model.recompute_granularity == "full":
            count = model.recompute_num_layers or 1
            group, spared = (1, count) if model.recompute_method == "block" else (count, model.num_layers)
        held, left = Held(), spared * width
        for place, symbols in chunk.runs:
            early, rest = symbols[:left], symbols[left:]
            left -= len(early)
            if early:
                units = {early[start : start + group * width] for start in range(0, len(early), group * width)}
                redone = max(sum(self._run(place, unit)[:3]) for unit in units)
                inputs = -(-len(early) // (group * width)) * self.site.hidden if is_full else 0
                held = in_sequence(held, Held(inputs, redone))
            if rest:
                held = in_sequence(held, self._run(place, rest))
        return held

    def _run(self, place: Place, symbols: str) -> Held:
        """Layers of one kind are taken together, where the last of them stands."""
        held = Held()
        for kind in sorted(set(symbols) & _KINDS.keys(), key=symbols.rindex):
            if (place, kind) not in self._layers:
                self._layers[place, kind] = _KINDS[kind](self._sites[place])
            layer = self._layers[place, kind]
            earlier = in_sequence(Held(), layer, symbols.count(kind) - 1)
            summed = Held(*(ours + theirs for ours, theirs in zip(held, earlier, strict=True)))
            held = in_sequence(summed._replace(work=held.work, graph_work=held.graph_work), layer)
        return held
