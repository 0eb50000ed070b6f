"""What one optimizer step reports."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepRecord:
    """The same on every rank, but for `step_s`.

    Attributes:
        step: Counts from 1.
        loss: Mean next-token loss over the global batch, in nats.
        grad_norm: Before clipping.
        step_s: Wall time since the end of the step before, so that logging and garbage collection count.
        learning_rate: After this step, as Megatron logs it; the next update uses it.
        other_losses: MTP and router losses by Megatron's names, before their weights.
        skipped: The optimizer declined the update.
    """

    step: int
    loss: float
    grad_norm: float
    step_s: float
    learning_rate: float
    other_losses: dict[str, float]
    skipped: bool

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)
