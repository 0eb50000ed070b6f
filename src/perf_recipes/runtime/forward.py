"""The forward step that Megatron-Core's schedules call. Importing it does not load torch."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

LM_LOSS = "lm loss"

type ForwardStep = Callable[..., tuple[Any, Callable[..., Any]]]


def forward_step(
    data_iterator: Iterator[Mapping[str, Any]], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    """Run one microbatch through one model chunk or, under combined 1F1B, plan it. Nothing is read on the host.

    Returns:
        The chunk's output, which on the last stage is each token's loss, and a function from that to the sum of the
        losses, the number of tokens in it, and what to log.
    """
    batch = next(data_iterator)
    run = model.build_schedule_plan if return_schedule_plan else model
    output = run(
        batch["tokens"],
        batch["position_ids"],
        None,
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
        packed_seq_params=batch.get("packed_seq_params"),
    )
    return output, functools.partial(_loss, batch["loss_mask"])


def _loss(mask: Any, token_losses: Any) -> tuple[Any, Any, dict[str, Any]]:
    total, tokens = (token_losses.reshape(-1).float() * mask.reshape(-1)).sum(), mask.sum()
    # The schedule divides `total` in place, so the report is a tensor of its own.
    return total, tokens.int(), {LM_LOSS: total.detach() / tokens}
