"""The forward step that Megatron-Core's schedules call, and the losses that a step reports."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker, get_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.runtime.data import Batch
from perf_recipes.runtime.faults.stops import Reason

LM_LOSS = "lm loss"
_ROUTER_LOSSES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


def forward_step(
    data: Iterator[Batch], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    """Run one microbatch through one model chunk or, under combined 1F1B, plan it. Nothing is read on the host."""
    batch = next(data)
    run = model.build_schedule_plan if return_schedule_plan else model
    output = run(batch["tokens"], batch["position_ids"], None, labels=batch["labels"], loss_mask=batch["loss_mask"])
    return output, functools.partial(_loss, batch["loss_mask"])


def _loss(mask: torch.Tensor, token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    total, tokens = (token_losses.reshape(-1).float() * mask.reshape(-1)).sum(), mask.sum()
    # The schedule divides `total` in place, so the report is a tensor of its own.
    return total, tokens.int(), {LM_LOSS: total.detach() / tokens}


class LossMeter:
    """Gathers a step's losses from all ranks, with one collective and no read on the host."""

    def __init__(self, cfg: ConfigContainer, config: Any, groups: Any, device: torch.device) -> None:
        destroy_moe_metrics_tracker()  # both trackers are process-wide, and sized by the first model that uses them
        MTPLossLoggingHelper.reset_metrics_tracker()
        self._device = device
        self._own = torch.zeros(0, device=device)
        self._stage_ranks: int = dist.get_world_size() // groups.pp.size()
        self._mtp_depth = config.mtp_num_layers or 0
        mtp_copies = min(self._mtp_depth, 1) if config.mtp_use_repeated_layer else self._mtp_depth
        self._moe_layers = (decoder_symbols(cfg) + mtp_symbols(cfg) * mtp_copies).count("E")
        self._router = _router_loss_names(config) if self._moe_layers else []
        self.names = [LM_LOSS, *(f"mtp_{depth + 1} loss" for depth in range(self._mtp_depth)), *self._router]

    def collect(
        self, reports: list[dict[str, torch.Tensor]], num_microbatches: int, vote: Reason | None = None
    ) -> torch.Tensor:
        """Each loss's mean over the global batch, then the votes for each `Reason`. Equal on all ranks."""
        shared = torch.zeros(len(self.names) + len(Reason) + self._mtp_depth, device=self._device)
        totals = shared[: len(self.names)]
        if reports:  # only the last pipeline stage has any
            totals[0] = torch.stack([report[LM_LOSS] for report in reports]).sum()
        mtp, mtp_counts = slice(1, 1 + self._mtp_depth), shared[len(self.names) + len(Reason) :]
        self._add_mtp(totals[mtp], mtp_counts, num_microbatches)
        self._add_router(totals[1 + self._mtp_depth :])
        if vote:
            shared[len(self.names) + list(Reason).index(vote)].fill_(1)
        self._own = totals.clone()
        dist.all_reduce(shared)
        means = shared[: len(self.names) + len(Reason)] / (num_microbatches * self._stage_ranks)
        if self._mtp_depth:
            means[mtp] = totals[mtp] / mtp_counts.clamp(min=1)
        return means

    def ranks_not_finite(self) -> list[int]:
        """Whose own share of the last losses was not finite. Every rank must call it."""
        marks = torch.zeros(dist.get_world_size(), device=self._device)
        marks[dist.get_rank()] = ~self._own.isfinite().all()
        dist.all_reduce(marks)
        return [rank for rank, mark in enumerate(marks.tolist()) if mark]

    def _add_mtp(self, totals: torch.Tensor, counts: torch.Tensor, num_microbatches: int) -> None:
        if "loss_values" in (tracker := MTPLossLoggingHelper.tracker):
            if tracker.get("per_token"):  # context-parallel ranks hold unequal numbers of MTP's targets
                totals.copy_(tracker["loss_sums"])
                counts.copy_(tracker["loss_token_counts"])
            else:
                totals.copy_(tracker["loss_values"])
                counts.fill_(num_microbatches)
            MTPLossLoggingHelper.clean_metrics_in_tracker()

    def _add_router(self, totals: torch.Tensor) -> None:
        tracker = get_moe_metrics_tracker()
        for index, name in enumerate(self._router):
            if entry := tracker.metrics.get(name):
                # Ranks of a reduce group each hold a part of one value; all others hold a value each.
                parts = 1 if entry.reduce_group is None else entry.reduce_group.size()
                totals[index] = entry.values.sum() * (parts / self._moe_layers)
        tracker.clear()


def _router_loss_names(config: Any) -> list[str]:
    kinds = config.moe_router_load_balancing_type
    names = [_ROUTER_LOSSES[kind] for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind in _ROUTER_LOSSES]
    return (names if config.moe_aux_loss_coeff else []) + (["z_loss"] if config.moe_z_loss_coeff else [])
