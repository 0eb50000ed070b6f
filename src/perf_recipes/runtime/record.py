"""What a run measures: at each optimizer step, and of its memory."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class StepRecord:
    """The same on every rank, but for `step_s` and `timers_s`.

    Attributes:
        step: Counts from 1.
        loss: Mean next-token loss over the global batch, in nats.
        grad_norm: Before clipping.
        step_s: Wall time since the end of the step before, so that logging and garbage collection count.
        learning_rate: After this step, as Megatron logs it; the next update uses it.
        other_losses: MTP and router losses by Megatron's names, before their weights.
        skipped: The optimizer declined the update.
        timers_s: The parts of the step that `logger.timing_log_level` asks for, by Megatron's names.
        statistics: "num zeros" in the gradient, "params norm" and "max attention logit", if the config asks.
        global_batch_size: The samples in this step.
        consumed_samples: Those in the run so far.
    """

    step: int
    loss: float
    grad_norm: float
    step_s: float
    learning_rate: float
    other_losses: dict[str, float]
    skipped: bool
    timers_s: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, float] = field(default_factory=dict)
    global_batch_size: int = 0
    consumed_samples: int = 0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclass(frozen=True, slots=True)
class PeakMemory:
    """The most that any rank has held since the launch began.

    Attributes:
        allocated_gib: In tensors on its GPU or, on a CPU, resident.
        reserved_gib: By PyTorch's CUDA allocator; `None` on a CPU.
        rank: The one that allocated the most.
    """

    allocated_gib: float
    reserved_gib: float | None
    rank: int
