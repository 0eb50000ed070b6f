"""How many keys sparse attention reads. No indexer chooses any in a rehearsal."""

from dataclasses import dataclass

from perf_recipes.config import ConfigContainer


@dataclass(slots=True)
class Sparsity:
    """Which of a query's indices point at a key is in their values, so the count is taken from the config's sizes."""

    window: int = 0
    length: int = 1
    sequences: int = 1

    def follow(self, cfg: ConfigContainer) -> None:
        """Take the facts from `cfg`."""
        self.window, self.length = cfg.model.csa_window_size, cfg.model.seq_length
        self.sequences = cfg.train.micro_batch_size

    def keys_seen(self, queries: int, keys: int, slots: int) -> float:
        """By the average causal query. Keys beyond the queries' own are pooled, or a neighbour's window."""
        pooled = (keys - queries) // self.sequences
        if pooled <= 0 or slots <= self.window:
            return min(slots, self.window)
        ratio = 4 if 8 * pooled > self.length else 128
        most = min(slots - self.window, self.length // ratio)
        return self.window + most * (1 - most * ratio / (2 * self.length))


SPARSITY = Sparsity()
