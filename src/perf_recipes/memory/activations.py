"""What one microbatch makes a pipeline stage hold."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from perf_recipes.model.layers.base import Layer
from perf_recipes.model.spec import Block, ModelSpec

_PAGED_SETS = 4
"""Under combined 1F1B, so many more sets of a layer's paged tensors are at the token budget's full size: the forward
layer's, its dispatched tokens and outputs, those still being stashed, and those being reloaded."""


class Footprint(NamedTuple):
    """Bytes."""

    saved: float = 0
    """From the forward pass until the backward pass."""
    workspace: float = 0
    """For a moment, on top of what is saved: gradients, casts, and whatever is recomputed or fetched back."""
    graphed: float = 0
    """Saved in the pool of the per-layer CUDA graphs, which nothing else can use."""
    graph_workspace: float = 0
    graph_io: float = 0
    """Inputs and outputs that a graph holds at fixed addresses, where eager code would free or share them."""
    stashed: float = 0
    logits: float = 0
    """A part of `saved`."""


def in_sequence(parts: Iterable[tuple[Footprint, int]]) -> Footprint:
    """Each part so many times over. By one's backward pass, the tensors of all that follow it have been freed."""
    saved = peak = graphed = graph_peak = graph_io = stashed = logits = 0.0
    for part, times in parts:
        saved += times * part.saved
        graphed += times * part.graphed
        peak, graph_peak = max(peak, saved + part.workspace), max(graph_peak, graphed + part.graph_workspace)
        graph_io += times * part.graph_io
        stashed += times * part.stashed
        logits += times * part.logits
    return Footprint(saved, peak - saved, graphed, graph_peak - graphed, graph_io, stashed, logits)


def _layer_footprint(layer: Layer) -> Footprint:
    """Each list is of the eager part, then of the graphed part."""
    saved, workspace, passing = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]
    graph_io = paged = logits = 0.0
    for lifetime, size, is_graphed in layer.allocations:
        if lifetime in ("saved", "logits"):
            saved[is_graphed] += size
            logits += size if lifetime == "logits" else 0
        elif lifetime == "workspace":
            workspace[is_graphed] = max(workspace[is_graphed], size)
        elif lifetime == "graph":
            graph_io += size if is_graphed else 0
        elif lifetime not in ("library", "lasting"):  # Offloaded tensors are back for two layers at once.
            passing[is_graphed] += 2 * size if lifetime == "offloaded" else size
            paged += size if lifetime == "paged" else 0
    stashed = paged / (layer.model.moe_expert_rank_capacity_factor or 1)  # It holds only the rows that are used.
    eager, graph = (own + extra for own, extra in zip(workspace, passing, strict=True))
    return Footprint(saved[0], eager, saved[1], graph, graph_io, stashed, logits)


class ActivationModel:
    """Works out each kind of block and of stage once."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._model = spec, spec.cfg.model
        self._budget = self._model.moe_expert_rank_capacity_factor or 1
        self._blocks: dict[tuple[Layer, ...], Footprint] = {}
        self._stages: dict[tuple[Block, ...], Footprint] = {}

    def of(self, stage: tuple[Block, ...]) -> Footprint:
        """From the stage's input to its output or its loss."""
        if stage not in self._stages:
            self._stages[stage] = in_sequence(self._parts(stage))
        return self._stages[stage]

    def combined_workspace(self, stage: tuple[Block, ...]) -> float:
        """Under combined 1F1B, a layer's forward pass has run before another's backward pass frees anything.

        The backward pass has freed its logits by then, but its embedding's gradient comes after the next ones are made.
        """
        spec, whole = self._spec, self.of(stage)
        blocks = set(spec.decoder)
        saved = max((self._block(block.layers).saved for block in blocks), default=0)
        busiest = max((self._block((layer,)).workspace for block in blocks for layer in block.layers), default=0)
        table = self._block((spec.embedding,)).workspace if Block((spec.embedding,)) in stage[:1] else 0
        paged = max((self._block(block.layers).stashed for block in blocks), default=0) * self._budget
        return max(whole.workspace, saved + busiest + _PAGED_SETS * paged - whole.logits, table)

    def _parts(self, stage: Sequence[Block]) -> Iterable[tuple[Footprint, int]]:
        model, paged = self._model, 0.0
        for recomputed, run in groupby(stage, lambda block: block.recomputed):
            if recomputed:  # A checkpoint saves its input, and its backward pass holds all of its layers.
                blocks, size = list(run), (model.recompute_method != "block" and model.recompute_num_layers) or 1
                units = [tuple(blocks[start : start + size]) for start in range(0, len(blocks), size)]
                redone = max(self._whole(tuple(one for block in unit for one in block.layers)) for unit in set(units))
                ctx = self._spec.embedding.ctx
                yield Footprint(ctx.residual * ctx.plain.bytes, redone), len(units)
                continue
            for block, alike in groupby(run):
                part = Footprint(0, self._whole(block.layers)) if block.offloaded else self._block(block.layers)
                paged = max(paged, part.stashed * self._budget)
                # The last layer's paged tensors are needed right after the loss, so they stay where they are.
                yield part._replace(workspace=part.workspace + paged) if part.logits else part, len(list(alike))

    def _whole(self, layers: tuple[Layer, ...]) -> float:
        part = self._block(layers)
        return part.saved + part.workspace + part.graphed

    def _block(self, layers: tuple[Layer, ...]) -> Footprint:
        if layers not in self._blocks:
            is_one = len(layers) == 1
            found = _layer_footprint(*layers) if is_one else in_sequence((self._block((one,)), 1) for one in layers)
            self._blocks[layers] = found
        return self._blocks[layers]
