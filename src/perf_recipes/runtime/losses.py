"""The losses that a step reports."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossLoggingHelper
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker, get_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.errors import ConfigError
from perf_recipes.runtime.faults.stops import Reason
from perf_recipes.runtime.forward import LM_LOSS, ForwardStep

_ROUTER_LOSSES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


def with_weighted_reports(step: ForwardStep, *, per_token: bool) -> ForwardStep:
    """The same step, but each figure that it reports becomes a sum and a count, for `WeightedLossMeter`."""

    def weighted(*args: Any, **keywords: Any) -> tuple[Any, Callable[..., Any]]:
        result = step(*args, **keywords)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"forward_step returned a {type(result).__name__}. Return (output, loss_func).")
        return result[0], functools.partial(_weighted_loss, result[1], per_token)

    return weighted


def _weighted_loss(loss_func: Callable[..., Any], per_token: bool, output: Any) -> tuple[Any, ...]:
    result = loss_func(output) if callable(loss_func) else None
    well_formed = isinstance(result, tuple | list) and len(result) in (2, 3) and isinstance(result[-1], Mapping)
    if not (result is not None and well_formed and torch.is_tensor(result[0]) and result[0].numel() == 1):
        raise ConfigError(
            "forward_step's loss_func must return (loss_sum, num_tokens, report) or (mean_loss, report), where the "
            "loss is a tensor of one number and the report is a dict."
        )
    loss, *counted, report = result
    if per_token and not counted:
        raise ConfigError(
            "model.calculate_per_token_loss=true requires a loss_func that returns (loss_sum, num_tokens, report). "
            "Return those, or set it to false."
        )
    counted = [_on_device(count, loss).int() for count in counted]
    weight = _on_device(counted[0] if counted else 1, loss).float().reshape(())
    pairs = {LM_LOSS: torch.stack([loss.detach().float().reshape(()), weight])}
    for name, reported in report.items():
        value = _on_device(reported, loss).float().reshape(-1)
        if len(value) not in (1, 2):
            raise ConfigError(f"loss_func reports {len(value)} numbers as {name!r}. Report a mean, or [sum, count].")
        # The mean of a microbatch that has no tokens is NaN, and counts for nothing.
        pairs[name] = value if len(value) == 2 else torch.stack([torch.where(weight > 0, value[0] * weight, 0), weight])
    return loss.clone(), *counted, pairs  # the schedule scales the loss in place


def _on_device(value: Any, beside: torch.Tensor) -> torch.Tensor:
    if torch.is_tensor(value):
        return value.detach().to(beside.device)
    if isinstance(value, tuple | list):
        return torch.stack([_on_device(part, beside).float().reshape(()) for part in value])
    return torch.full((), float(value), device=beside.device)


class LossMeter:
    """Gathers a step's losses from all ranks, with one collective and no read on the host."""

    def __init__(self, cfg: ConfigContainer, config: Any, groups: Any, device: torch.device) -> None:
        destroy_moe_metrics_tracker()  # the trackers are process-wide, and sized by the first model that uses them
        MTPLossLoggingHelper.reset_metrics_tracker()
        DSAIndexerLossLoggingHelper.tracker.clear()
        self._device = device
        self._own = torch.zeros(0, device=device)
        self._stage_ranks: int = dist.get_world_size() // groups.pp.size()
        self._mtp_depth = config.mtp_num_layers or 0
        mtp_copies = min(self._mtp_depth, 1) if config.mtp_use_repeated_layer else self._mtp_depth
        layers = decoder_symbols(cfg) + mtp_symbols(cfg) * mtp_copies
        self._moe_layers = layers.count("E") - config.moe_num_hash_layers  # which have nothing to balance
        self._indexers = layers.count("C") if config.dsa_indexer_loss_coeff and not config.csa_dense_mode else 0
        # Summed over a microbatch, where the gradient is divided by the step's tokens later.
        self._indexed = cfg.train.micro_batch_size * cfg.model.seq_length if config.calculate_per_token_loss else 1
        self._router = _router_loss_names(config) if self._moe_layers else []
        self.names = [LM_LOSS, *(f"mtp_{depth + 1} loss" for depth in range(self._mtp_depth)), *self._router]
        self.names += ["indexer loss"] if self._indexers else []

    @property
    def other_names(self) -> list[str]:
        """Of the losses that `collect` gives after the first."""
        return self.names[1:]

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
        if self._indexers and "values" in (tracker := DSAIndexerLossLoggingHelper.tracker):
            totals[-1] = tracker["values"].sum() / (self._indexers * self._indexed)
            DSAIndexerLossLoggingHelper.clean_loss_in_tracker()
        if vote:
            shared[len(self.names) + list(Reason).index(vote)].fill_(1)
        self._own = totals.clone()
        dist.all_reduce(shared)
        means = shared[: len(self.names) + len(Reason)] / (num_microbatches * self._stage_ranks)
        if self._mtp_depth:
            means[mtp] = totals[mtp] / mtp_counts.clamp(min=1)
        return means

    def mean_loss(self, batches: Iterable[list[dict[str, torch.Tensor]]], num_microbatches: int) -> float:
        """Over several global batches."""
        return float(torch.stack([self.collect(reports, num_microbatches)[0] for reports in batches]).mean())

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


class WeightedLossMeter(LossMeter):
    """For the reports of `with_weighted_reports`, whose microbatches may count unequally. It adds a collective."""

    def __init__(self, cfg: ConfigContainer, config: Any, groups: Any, device: torch.device, *, custom: bool) -> None:
        super().__init__(cfg, config, groups, device)
        self._reported = [] if custom else [LM_LOSS]

    @property
    def other_names(self) -> list[str]:
        return [*super().other_names, *self._reported[1:]]

    def collect(
        self, reports: list[dict[str, torch.Tensor]], num_microbatches: int, vote: Reason | None = None
    ) -> torch.Tensor:
        sums = self._sums(reports)
        rest = super().collect([], num_microbatches, vote)
        self._own[0] = sums[0, 0]
        means = self._means(sums)
        return torch.cat([means[:1], rest[1 : len(self.names)], means[1:], rest[len(self.names) :]])

    def mean_loss(self, batches: Iterable[list[dict[str, torch.Tensor]]], num_microbatches: int) -> float:
        reports = [{LM_LOSS: report[LM_LOSS].clone()} for reports in batches for report in reports]
        return float(self.collect(reports, num_microbatches)[0])

    def _sums(self, reports: list[dict[str, torch.Tensor]]) -> torch.Tensor:
        names = dict.fromkeys(name for report in reports for name in report)
        if not self._reported:
            self._reported = self._agree_on(list(names))
        if late := names.keys() - self._reported:
            raise ConfigError(
                f"loss_func reports {min(late)!r}, but did not on the first step. Report it from the start."
            )
        sums = torch.zeros(len(self._reported), 2, device=self._device)
        for name in names:
            sums[self._reported.index(name)] = torch.stack([one[name] for one in reports if name in one]).sum(0)
        return sums

    def _agree_on(self, names: list[str]) -> list[str]:
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, names)  # only the last pipeline stage knows them
        return list(dict.fromkeys([LM_LOSS, *(name for theirs in everyones for name in theirs)]))

    @staticmethod
    def _means(sums: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(sums)
        return torch.where(sums[:, 1] > 0, sums[:, 0] / sums[:, 1], sums[:, 0])


def _router_loss_names(config: Any) -> list[str]:
    kinds = config.moe_router_load_balancing_type
    names = [_ROUTER_LOSSES[kind] for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind in _ROUTER_LOSSES]
    return (names if config.moe_aux_loss_coeff else []) + (["z_loss"] if config.moe_z_loss_coeff else [])
