"""The matrices that Muon updates on a pipeline rank, and the part of them that one data-parallel rank owns."""

from collections import Counter
from itertools import cycle
from typing import NamedTuple

from perf_recipes.config import ConfigContainer
from perf_recipes.config.optimizers import is_layer_wise, uses_muon
from perf_recipes.model.context import Matrix, Width
from perf_recipes.model.layers.base import Layer
from perf_recipes.model.layers.vocabulary import Embedding, Output
from perf_recipes.model.parallel import replicas

_LEFT_TO_ADAM = "mixer.in_proj"  # Megatron-Core marks it, since it packs unlike projections.


class MuonShare(NamedTuple):
    """Of the routed experts' matrices, or of all others."""

    routed: bool
    parameters: float
    """On each rank, before data parallelism shards them."""
    owned: Counter[Matrix]
    """Those of the rank that has most to update."""
    owner: int
    """That rank's place in its data-parallel group."""

    @property
    def owned_parameters(self) -> float:
        """The size of `owned`."""
        return _parameters(self.owned)


def is_muon_matrix(cfg: ConfigContainer, layer: Layer, matrix: Matrix) -> bool:
    """Whether Muon updates one of the layer's weights."""
    return uses_muon(cfg) and not isinstance(layer, Embedding | Output) and matrix.module != _LEFT_TO_ADAM


def muon_routers(cfg: ConfigContainer, layer: Layer) -> list[Matrix]:
    """The layer's router if Muon updates it. The layer itself counts that among its `other_parameters`."""
    experts, ctx = max((matrix.experts for matrix in layer.weights), default=0), layer.ctx
    if not (experts and uses_muon(cfg)) or cfg.get("model.moe_router_skip_muon"):
        return []
    return [Matrix("mlp.router", Width(experts, "num_moe_experts"), ctx.hidden, ctx.plain, ctx.plain)]


def muon_shares(cfg: ConfigContainer, held: Counter[Layer]) -> list[MuonShare]:
    """For a rank that holds these layers. Empty without Muon."""
    groups: dict[bool, list[Matrix]] = {}
    for layer, times in held.items() if uses_muon(cfg) else ():
        for matrix in [one for one in layer.weights if is_muon_matrix(cfg, layer, one)] + muon_routers(cfg, layer):
            copies = max(matrix.experts // cfg.model.expert_model_parallel_size, 1)
            groups.setdefault(bool(matrix.experts), []).extend([matrix] * times * copies)
    return [
        MuonShare(routed, sum(map(_size, matrices)), *_fullest(matrices, owners(cfg, routed)))
        for routed, matrices in groups.items()
    ]


def owners(cfg: ConfigContainer, routed: bool) -> int:
    """Among how many ranks the matrices are shared out."""
    group = replicas(cfg, routed=routed)
    return group.ranks // group.weight_shards if is_layer_wise(cfg) else 1


def _fullest(matrices: list[Matrix], ranks: int) -> tuple[Counter[Matrix], int]:
    """Megatron-Core deals them out from the smallest, back and forth along the ranks."""
    hands = [Counter[Matrix]() for _ in range(min(ranks, len(matrices)))]
    for hand, matrix in zip(cycle(hands + hands[::-1]), sorted(matrices, key=_size)):
        hand[matrix] += 1
    fullest = max(hands, key=_parameters)
    return fullest, hands.index(fullest)


def orthogonalized_shape(cfg: ConfigContainer, matrix: Matrix) -> tuple[float, float]:
    """The shorter and the longer side of what one rank's Newton-Schulz iteration works on."""
    is_gathered = cfg.get("optimizer.muon_tp_mode") in ("duplicated", "auto")
    sides = [side.size if is_gathered else side.local for side in (matrix.outputs, matrix.inputs)]
    return min(sides), max(sides)


def _size(matrix: Matrix) -> float:
    return matrix.outputs.local * matrix.inputs.local


def _parameters(matrices: Counter[Matrix]) -> float:
    return sum(_size(matrix) * count for matrix, count in matrices.items())
