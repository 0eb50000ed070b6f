"""Compressed attention's kernels: FlashMLA's forward pass, the cuDNN frontend's `DSA`, and the Hadamard rotation."""

from typing import Any

import torch

from perf_recipes.rehearsal.gpu.memory import empty, like
from perf_recipes.rehearsal.ledger import LEDGER, Matmul, Role
from perf_recipes.rehearsal.sparsity import SPARSITY
from perf_recipes.rehearsal.stand_ins.library import absent, provide, require


def _count(role: Role, multiply_adds: float) -> None:
    LEDGER.multiplied(Matmul("attention", None, role, "bf16"), round(multiply_adds * (2 if role == "forward" else 4)))


def _attend(q: Any, kv: Any, indices: Any, scale: float, d_v: int, **options: Any) -> tuple[torch.Tensor, ...]:
    require(q.dtype == kv.dtype == torch.bfloat16 and indices.dtype == torch.int32, "FlashMLA takes BF16 and int32")
    require(
        q.shape[-1] in (512, 576) and d_v == 512 and q.shape[1] in (64, 128), "FlashMLA has no kernel for these heads"
    )
    _count("forward", 2 * q.numel() * SPARSITY.keys_seen(len(q), len(kv), indices.shape[-1]))
    return empty((*q.shape[:2], d_v), q.dtype), empty(q.shape[:2], torch.float32), empty(q.shape[:2], torch.float32)


def _attend_backward(
    q: Any,
    kv: Any,
    out: Any,
    d_out: Any,
    lse: Any,
    sink: Any,
    indices: Any,
    deterministic: bool = False,
    **options: Any,
) -> dict[str, torch.Tensor]:
    _count("input gradient", 2 * q.numel() * SPARSITY.keys_seen(len(q), len(kv), indices.shape[-1]))
    return {"dq": like(q), "dkv": like(kv), "d_sink": like(sink)}


def _compact(indices: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"indices": like(indices), "topk_length": empty([len(indices)], torch.int32)}


def _score(q: Any, k: Any, weights: Any, ratio: int, max_seqlen_k: int | None = None, **options: Any) -> dict[str, Any]:
    keys = max_seqlen_k or k.shape[1]
    _count("forward", q.numel() * keys)
    return {"scores": empty((*q.shape[:-2], keys), torch.float32)}


def _score_backward(q: Any, weights: Any, k: Any, *others: Any, **options: Any) -> dict[str, torch.Tensor]:
    """At the cost that `flops_per_token` gives it, which is that of scoring every key."""
    _count("input gradient", q.numel() * (SPARSITY.length // 4))
    return {"d_index_q": like(q), "d_weights": like(weights), "d_index_k": like(k)}


def _top_k(scores: torch.Tensor, lengths: torch.Tensor, top_k: int, **options: Any) -> dict[str, torch.Tensor]:
    return {"indices": empty((len(scores), top_k), torch.int32)}


def _score_chosen(q: Any, k: Any, other: Any, indices: Any, *scale: float, **options: Any) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("target", "predict"), empty(indices.shape, torch.float32))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return like(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return like(grad)


def _rotate(x: torch.Tensor, scale: float) -> Any:
    return _Rotation.apply(x)


def install() -> None:
    """Provide the three, after `cudnn`."""
    kernels: dict[str, Any] = {
        "sparse_attention_backward": _attend_backward,
        "compactify": _compact,
        "indexer_forward": _score,
        "indexer_backward": _score_backward,
        "indexer_top_k": _top_k,
        "sparse_attn_score_recompute": _score_chosen,
        "sparse_indexer_score_recompute": _score_chosen,
    }
    dense = ("dense_attn_score_recompute", "dense_indexer_score_recompute", "dense_indexer_backward")
    kernels |= dict.fromkeys(dense, absent("the indexer's loss over all keys"))
    provide("cudnn.DSA", {f"{name}_wrapper": kernel for name, kernel in kernels.items()})
    provide("flash_mla", {"flash_mla_sparse_fwd": _attend})
    provide("fast_hadamard_transform", {"hadamard_transform": _rotate})
