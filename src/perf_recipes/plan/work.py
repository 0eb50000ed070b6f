"""Amounts of work, before any efficiency is applied: seconds at a peak rate, or counts of events."""

from collections.abc import Iterable

EXCHANGES = ("tp", "cp", "ep", "pp", "dp")
"""The kinds of communication. Each has the amounts KIND.nvlink, KIND.network and KIND.calls."""


class Work(dict[str, float]):
    """Amounts by name. `pricing` says what each name costs."""

    def __missing__(self, name: str) -> float:
        return 0.0

    def add(self, other: "Work", times: float = 1) -> "Work":
        """Add `other` in place."""
        for name, amount in other.items():
            self[name] += times * amount
        return self

    def forward(self) -> "Work":
        """The forward pass of work that covers both: half the communication, and a third of the rest."""
        return Work({name: amount / (2 if name[:2] in EXCHANGES else 3) for name, amount in self.items()})

    def captured(self) -> "Work":
        """The same work as one CUDA graph for each pass."""
        return Work(self, launches=2.0, expert_launches=0.0)


def total(parts: Iterable[Work]) -> Work:
    """The sum, as new work."""
    result = Work()
    for part in parts:
        result.add(part)
    return result
