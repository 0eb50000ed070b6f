"""What one microbatch makes a whole chunk of the model hold."""

from perf_recipes.config import ConfigContainer, padded_vocab_size
from perf_recipes.memory import feed_forward, mixers
from perf_recipes.memory.site import Chunk, Held, Place, Site, symbols_per_layer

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

    def __init__(self, cfg: ConfigContainer) -> None:
        self._cfg, self.site = cfg, Site.of(cfg, "inner")
        self._layers: dict[tuple[Place, str], Held] = {}
        self._chunks: dict[Chunk, Held] = {}

    def of(self, chunk: Chunk) -> Held:
        """From the chunk's input to its output or its loss."""
        if chunk not in self._chunks:
            self._chunks[chunk] = self._whole(chunk)
        return self._chunks[chunk]

    def combined_work(self) -> float:
        """Under combined 1F1B, one layer's forward pass has run before another's backward pass frees anything."""
        layers = [layer for (place, _), layer in self._layers.items() if place == "inner"] or [Held()]
        kept = sorted(layer.kept for layer in layers)[-symbols_per_layer(self._cfg) :]
        return sum(kept) + max(layer.work for layer in layers)

    def logits(self, chunk: Chunk) -> float:
        """The part of what the chunk keeps that is logits. Only Transformer Engine's loss works on them in place."""
        model = self._cfg.model
        each = self.site.plain.one_way if self._loss_is_in_place() else _FP32
        numbers = self.site.tokens * padded_vocab_size(self._cfg) / model.tensor_model_parallel_size
        return chunk.has_loss * (1 + (model.mtp_num_layers or 0)) * numbers * each

    def _loss_is_in_place(self) -> bool:
        model = self._cfg.model
        is_fused = model.cross_entropy_loss_fusion and model.cross_entropy_fusion_impl != "native"
        return is_fused or self._cfg.target.backend == "portable"

    def _whole(self, chunk: Chunk) -> Held:
        model, site = self._cfg.model, self.site
        table = padded_vocab_size(self._cfg) / model.tensor_model_parallel_size * model.hidden_size
        table *= site.plain.one_way
        embedding = Held(work=table + site.tokens * model.hidden_size * site.plain.one_way)  # Its gradient is dense.
        held = in_sequence(embedding if chunk.has_embedding else Held(), self._decoder(chunk))
        depths = model.mtp_num_layers or 0
        if chunk.mtp:
            joined = site.own_tokens * 2 * model.hidden_size * Site.of(self._cfg, "mtp").format("eh_proj").one_way
            layers = self._run("mtp", chunk.mtp)
            if model.recompute_granularity == "full" and model.recompute_method == "uniform":
                layers = Held(0, layers.kept + layers.work)
            depth = in_sequence(embedding._replace(kept=3 * site.hidden + joined), layers)
            held = in_sequence(held, depth, depths)
        if chunk.has_loss:
            logits = self.logits(chunk)
            work = site.tokens * model.hidden_size * site.plain.one_way + site.hidden * model.sequence_parallel
            work += table * (not model.gradient_accumulation_fusion)
            if not self._loss_is_in_place():  # The BF16 logits, or their gradient, beside the FP32 ones.
                work = max(work, logits / (1 + depths) / 2)
            held = in_sequence(held, Held(2 * site.hidden + logits, work))
        return held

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
                self._layers[place, kind] = _KINDS[kind](self.site if place == "inner" else Site.of(self._cfg, place))
            layer = self._layers[place, kind]
            earlier = in_sequence(Held(), layer, symbols.count(kind) - 1)
            summed = Held(*(ours + theirs for ours, theirs in zip(held, earlier, strict=True)))
            held = in_sequence(summed._replace(work=held.work, graph_work=held.graph_work), layer)
        return held
