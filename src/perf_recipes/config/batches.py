"""The global batch of each step, and the samples that the steps add up to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from perf_recipes.config.container import ConfigContainer

SCHEDULE_LENGTHS = {
    f"scheduler.{name}_samples": f"scheduler.{name}_iters" for name in ("lr_decay", "lr_warmup", "lr_wsd_decay")
}
"""Each length of the learning-rate schedule in samples, and its key in steps."""


@dataclass(frozen=True, slots=True)
class BatchSchedule:
    """A batch that rises from `first` to `last` in equal increments, evenly over `ramp_samples`, and then stays.

    A step's batch depends only on the samples read before it. `steps_done` and `samples_done` are where a resumed run
    stands, whatever batches took it there.
    """

    first: int
    increment: int
    last: int
    ramp_samples: int
    steps_done: int = 0
    samples_done: int = 0

    @classmethod
    def constant(cls, size: int) -> "BatchSchedule":
        return cls(size, 1, size, 0)

    @classmethod
    def of(cls, cfg: ConfigContainer) -> "BatchSchedule":
        """A ramp that `ramp_fault` refuses counts as none."""
        last, ramp = cfg.train.global_batch_size, cfg.train.rampup_batch_size
        return cls.constant(last) if ramp is None or ramp_fault(cfg) else cls(ramp[0], ramp[1], last, ramp[2])

    def resumed(self, steps: int, samples: int) -> "BatchSchedule":
        return replace(self, steps_done=steps, samples_done=samples)

    @property
    def sizes(self) -> range:
        return range(self.first, self.last + 1, self.increment)

    def size_after(self, samples: int) -> int:
        """The batch of the step that begins once `samples` have been read."""
        if samples >= self.ramp_samples:
            return self.last
        return self.sizes[samples * (len(self.sizes) - 1) // self.ramp_samples]

    def samples_after(self, step: int) -> int:
        """The samples read by the end of `step`, which is not before `steps_done`."""
        for steps, samples, size, count in self._stretches():
            if count is None or step <= steps + count:
                return samples + (step - steps) * size
        raise AssertionError("the last stretch has no end")

    def steps_within(self, limit: int) -> int:
        """The last step that ends within `limit` samples."""
        for steps, samples, size, count in self._stretches():
            if count is None or limit < samples + count * size:
                return steps + max(limit - samples, 0) // size
        raise AssertionError("the last stretch has no end")

    def _stretches(self) -> Iterator[tuple[int, int, int, int | None]]:
        """For each batch size: the steps and samples before it, the size, and how many steps have it."""
        steps, samples = self.steps_done, self.samples_done
        while (size := self.size_after(samples)) != self.last:
            grows_at = -(-(self.sizes.index(size) + 1) * self.ramp_samples // (len(self.sizes) - 1))
            count = -(-(grows_at - samples) // size)
            yield steps, samples, size, count
            steps, samples = steps + count, samples + count * size
        yield steps, samples, self.last, None


def ramp_fault(cfg: ConfigContainer) -> str | None:
    """Why `train.rampup_batch_size` does not lead to the global batch."""
    last, ramp = cfg.train.global_batch_size, cfg.train.rampup_batch_size
    if ramp is None:
        return None
    if len(ramp) != 3:
        return "must be three numbers: [first batch, increment, samples in the ramp]"
    if ramp[0] >= last:
        return f"must start below train.global_batch_size={last}"
    if (last - ramp[0]) % ramp[1]:
        return f"does not reach train.global_batch_size={last} from {ramp[0]} in increments of {ramp[1]}"
    return None


def schedule_counts_samples(cfg: ConfigContainer) -> bool:
    """Whether the learning rate follows the samples read, and not the steps."""
    return cfg.train.train_samples is not None or any(cfg.get(key) is not None for key in SCHEDULE_LENGTHS)


def schedule_in_samples(cfg: ConfigContainer) -> dict[str, int | None]:
    """What each of `SCHEDULE_LENGTHS` comes to by its key in steps. A decay to the last step spans the whole run."""
    batches, scheduler, train = BatchSchedule.of(cfg), cfg.scheduler, cfg.train
    whole_run = train.train_samples if scheduler.lr_decay_iters == train.train_iters else None
    final = scheduler.lr_wsd_decay_iters if scheduler.lr_decay_style == "WSD" else None
    lengths = (
        whole_run or batches.samples_after(scheduler.lr_decay_iters),
        batches.samples_after(scheduler.lr_warmup_iters),
        final and final * batches.last,
    )
    return dict(zip(SCHEDULE_LENGTHS, lengths, strict=True))
