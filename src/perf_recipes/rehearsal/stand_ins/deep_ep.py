"""DeepEP's and HybridEP's buffers. Their own communication memory lies outside torch, and is not counted."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from perf_recipes.rehearsal.gpu import collectives, values
from perf_recipes.rehearsal.gpu.driver import nothing
from perf_recipes.rehearsal.gpu.memory import empty
from perf_recipes.rehearsal.ledger import LEDGER
from perf_recipes.rehearsal.routing import ROUTING, even_shares
from perf_recipes.rehearsal.stand_ins.library import VERSIONS, provide, require


def _exchange(op: str, group: Any, rows: int, like: torch.Tensor) -> None:
    LEDGER.used(f"deep_ep.{op}")
    collectives.enter(op, group, rows * like.shape[1] * like.element_size())


class _Event:
    __init__ = current_stream_wait = nothing


class _Tuning:
    def get_nvl_buffer_size_hint(self, hidden_bytes: int, ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


@dataclass(frozen=True, slots=True)
class _Route:
    sent: int
    received: int


class Buffer:
    """DeepEP. A token goes once to each rank that holds any of its experts, and the caller sorts by expert."""

    _GROUP_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
    set_num_sms = staticmethod(lambda count: require(count % 2 == 0, "The SM count must be even"))

    def __init__(self, group: Any, num_nvl_bytes: int = 0, num_rdma_bytes: int = 0) -> None:
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    @classmethod
    def get_dispatch_config(cls, ranks: int) -> _Tuning:
        require(ranks in cls._GROUP_SIZES, f"Unsupported number of EP ranks: {ranks}")
        return _Tuning()

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx: torch.Tensor, num_experts: int, **options: Any) -> tuple[Any, ...]:
        ranks = self.group.size()
        in_rank = empty((len(topk_idx), ranks), torch.bool)
        return empty([ranks], torch.int32), None, empty([num_experts], torch.int32), in_rank, _Event()

    def dispatch(self, x: torch.Tensor, handle: _Route | None = None, **given: Any) -> tuple[Any, ...]:
        if handle is not None:
            _exchange("deepep_dispatch", self.group, handle.received, x)
            return empty((handle.received, x.shape[1]), x.dtype), None, None, None, None, _Event()
        LEDGER.read_on_host()  # it waits for the counts, to size what it returns
        tokens, topk = given["topk_idx"].shape
        experts, ranks = len(given["num_tokens_per_expert"]), self.group.size()
        local = experts // ranks
        missed = math.comb(experts - local, topk) / math.comb(experts, topk)
        rows, LEDGER.routed_rows = math.ceil(tokens * ranks * (1 - missed)), tokens * topk
        _exchange("deepep_dispatch", self.group, rows, x)
        indices = values.write(empty((rows, topk), torch.int64), _local_experts(rows, topk, tokens * topk, local))
        received, weights = empty((rows, x.shape[1]), x.dtype), empty((rows, topk), torch.float32)
        return received, indices, weights, even_shares(tokens * topk, local), _Route(tokens, rows), _Event()

    def combine(self, x: torch.Tensor, handle: _Route, topk_weights: Any = None, **options: Any) -> tuple[Any, ...]:
        require(len(x) == handle.received, f"combine got {len(x)} rows, and dispatch gave {handle.received}")
        _exchange("deepep_combine", self.group, handle.received, x)
        weights = None if topk_weights is None else empty((handle.sent, topk_weights.shape[1]), torch.float32)
        return empty((handle.sent, x.shape[1]), x.dtype), weights, _Event()


def _local_experts(rows: int, topk: int, routed: int, experts: int) -> torch.Tensor:
    """Each received token's experts on this rank, with -1 for those elsewhere."""
    slot = torch.arange(rows * topk).view(topk, rows).T
    return torch.where(slot < routed, slot * experts // routed, -1)


class HybridEPBuffer:
    """HybridEP, which also sorts the tokens by expert."""

    def __init__(
        self, group: Any, hidden_dim: int, max_num_of_tokens_per_rank: int, num_local_experts: int, **options: Any
    ) -> None:
        self.group, self._experts = group, num_local_experts

    def dispatch_with_permute(
        self,
        *,
        hidden: torch.Tensor,
        probs: torch.Tensor | None = None,
        num_permuted_tokens: Any = None,
        pad_multiple: int | None = None,
        handle: Any = None,
        fuse_permute_dispatch: bool = False,
        **options: Any,
    ) -> tuple[Any, ...]:
        require(hidden.dtype is torch.bfloat16, f"HybridEP exchanges bfloat16 tokens, not {hidden.dtype}")
        LEDGER.routed_rows = routed = len(hidden) * ROUTING.topk * ROUTING.copies
        shares = even_shares(routed, self._experts, pad_multiple)
        _exchange("hybridep_dispatch", self.group, routed, hidden)
        if num_permuted_tokens is None:
            LEDGER.read_on_host()  # it waits for the counts, to size what it returns
            rows, counts = sum(shares), torch.tensor(shares)
        else:
            rows, counts = int(num_permuted_tokens), values.counts(shares, torch.int32)
        handle = handle or (_Route(len(hidden), routed), values.counts([sum(shares) > rows], torch.int32))
        probs = None if probs is None else empty([rows], probs.dtype)
        return empty((rows, hidden.shape[1]), hidden.dtype), probs, None, counts, handle

    def combine_with_unpermute(
        self, *, hidden: torch.Tensor, handle: Any, probs: torch.Tensor | None = None, **options: Any
    ) -> tuple[Any, ...]:
        route = handle[0]
        _exchange("hybridep_combine", self.group, route.received, hidden)
        probs = None if probs is None else empty((route.sent, self._experts * self.group.size()), probs.dtype)
        return empty((route.sent, hidden.shape[1]), hidden.dtype), probs


def install() -> None:
    """Provide `deep_ep`, as built from its hybrid-ep branch."""
    events = {"EventHandle": _Event, "EventOverlap": _Event}
    provide("deep_ep", None, Buffer=Buffer, HybridEPBuffer=HybridEPBuffer, __version__=VERSIONS["deep-ep"], **events)
    provide("deep_ep.utils", None, **events)
