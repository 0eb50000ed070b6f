"""Training samples, and their way to the device.

A sample depends only on the seed and on its number in the run, so every parallel layout sees the same batches.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

from perf_recipes.config import ConfigContainer
from perf_recipes.config.batches import BatchSchedule
from perf_recipes.config.documents import masks
from perf_recipes.config.layers import has_packed_rows
from perf_recipes.data import splits
from perf_recipes.data.splits import Split
from perf_recipes.runtime.documents import DocumentMasks, whole_sample

Batch = dict[str, Any]
"""Tensors of [micro batch, sequence]. Under attention masks they are one row, and there is `packed_seq_params`."""


class Samples(Protocol):
    """A numbered series of `seq_length + 1` token ids: the inputs, and one more for the last label."""

    def __getitem__(self, number: int) -> npt.NDArray[np.integer[Any]]: ...


class SyntheticTokens:
    """Uniformly random tokens."""

    def __init__(self, vocab_size: int, seq_length: int, seed: int, split: Split = "train") -> None:
        self._vocab_size, self._seq_length = vocab_size, seq_length
        self._seed = seed if split == "train" else seed + 2**31  # which is no run's seed

    def __getitem__(self, number: int) -> npt.NDArray[np.int64]:
        return self._generator(number).integers(self._vocab_size, size=self._seq_length + 1)

    def _generator(self, number: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, number])


class CountingTokens(SyntheticTokens):
    """Stretches of Megatron-Core's mock documents, which count up from 1 and end with `eod_id` or the last id."""

    def __init__(
        self, vocab_size: int, seq_length: int, seed: int, split: Split = "train", eod_id: int | None = None
    ) -> None:
        super().__init__(vocab_size, seq_length, seed, split)
        eod_id = vocab_size - 1 if eod_id is None else eod_id
        self._documents = MockGPTLowLevelDataset(SimpleNamespace(vocab_size=vocab_size, eod=eod_id))
        self._ends = np.cumsum(self._documents.sequence_lengths, dtype=np.int64)

    def __getitem__(self, number: int) -> npt.NDArray[np.int64]:
        start = self._generator(number).integers(self._ends[-1] - self._seq_length)
        first, last = np.searchsorted(self._ends, [start, start + self._seq_length], side="right")
        tokens: npt.NDArray[np.int64] = np.concatenate([self._documents[index] for index in range(first, last + 1)])
        return tokens[start - (self._ends[first - 1] if first else 0) :][: self._seq_length + 1]


class TextBytes:
    """The bytes of text files, end to end, cut into sequences. Each pass takes them all once, in a new order."""

    def __init__(
        self, paths: Sequence[str], seq_length: int, seed: int, shares: str = "1", split: Split = "train"
    ) -> None:
        self._files = [np.memmap(Path(path), dtype=np.uint8, mode="r") for path in paths]
        self._ends = np.cumsum([len(file) for file in self._files])
        self._seq_length, self._seed = seq_length, seed
        self._sequences = splits.sequences(shares, split, (int(self._ends[-1]) - 1) // seq_length)
        self._per_pass = len(self._sequences)
        self._pass, self._order = -1, np.empty(0, dtype=np.int64)

    def __getitem__(self, number: int) -> npt.NDArray[np.uint8]:
        this_pass, place = divmod(number, self._per_pass)
        if this_pass != self._pass:
            self._pass = this_pass
            self._order = np.random.default_rng([self._seed, this_pass]).permutation(self._per_pass)
        start = self._sequences[self._order[place]] * self._seq_length
        stop = start + self._seq_length + 1
        first, last = np.searchsorted(self._ends, [start, stop - 1], side="right")
        pieces = []
        for index in range(first, last + 1):
            offset = int(self._ends[index]) - len(self._files[index])
            pieces.append(self._files[index][max(start - offset, 0) : stop - offset])
        return np.concatenate(pieces)


def open_samples(cfg: ConfigContainer, split: Split = "train", count: int | None = None) -> Samples:
    """The samples that the config's dataset section asks for: at least `count`, or as many as its run reads."""
    if cfg.dataset.kind == "indexed":
        from perf_recipes.runtime.indexed_data import IndexedTokens

        return IndexedTokens(cfg, split, count or _batches(cfg, split).samples_after(_steps(cfg, split)))
    if cfg.dataset.kind == "text":
        return TextBytes(cfg.dataset.paths, cfg.model.seq_length, cfg.rng.seed, cfg.dataset.split, split)
    if cfg.dataset.mock_tokens == "counting":
        eod_id = cfg.tokenizer.eod_id if masks(cfg) else None
        return CountingTokens(cfg.model.vocab_size, cfg.model.seq_length, cfg.rng.seed, split, eod_id)
    return SyntheticTokens(cfg.model.vocab_size, cfg.model.seq_length, cfg.rng.seed, split)


def _steps(cfg: ConfigContainer, split: Split) -> int:
    return cfg.train.train_iters if split == "train" else cfg.train.eval_iters


def _batches(cfg: ConfigContainer, split: Split) -> BatchSchedule:
    """Validation takes no part in a ramp, so that it reads the same samples all through the run."""
    return BatchSchedule.of(cfg) if split == "train" else BatchSchedule.constant(cfg.train.global_batch_size)


class StepData:
    """Gives this rank its microbatches, with one copy to the device per step. All ranks must build it together."""

    def __init__(
        self,
        cfg: ConfigContainer,
        groups: Any,
        device: torch.device,
        split: Split = "train",
        samples: Samples | None = None,
    ) -> None:
        self._samples, self._device, self._steps = samples or open_samples(cfg, split), device, _steps(cfg, split)
        self._cfg, self._split, self.batches = cfg, split, _batches(cfg, split)
        self.masks = DocumentMasks(cfg) if masks(cfg) else None
        # Indexed samples are scattered over storage that may be slow, so a step's are read during the step before.
        self._reader = ThreadPoolExecutor(1, "data") if cfg.dataset.kind == "indexed" else None
        self._ahead: dict[int, Future[npt.NDArray[np.int64]]] = {}
        micro_batch = cfg.train.micro_batch_size
        readers = groups.dp_gtp_remat  # ranks that only shard weights among themselves have their own samples too
        self._turn, self._turns = readers.rank(), (readers.size(), micro_batch)
        self._columns = _context_parallel_columns(cfg.model.seq_length, groups.cp.size(), groups.cp.rank())
        self._packing = {}
        if has_packed_rows(cfg):
            self._columns = np.arange(cfg.model.seq_length).reshape(groups.cp.size(), -1)[groups.cp.rank()]
            self._packing = {"packed_seq_params": whole_sample(cfg, device)}
        self._position_ids = torch.from_numpy(np.tile(self._columns, (micro_batch, 1))).to(device)
        self._loss_mask = torch.ones(self._position_ids.shape, device=device)

    @property
    def num_microbatches(self) -> int:
        """In a full global batch."""
        return self.batches.last // math.prod(self._turns)

    def has(self, step: int) -> bool:
        """Other data may end with the run. Mock data never does, so a benchmark's last step is like the rest."""
        return step <= self._steps or isinstance(self._samples, SyntheticTokens)

    def continue_from(self, steps: int, samples: int) -> None:
        """Go on after `steps`, which read `samples`. All ranks must call it together."""
        counted = self.batches.samples_after(self._steps)
        self.batches, self._steps = self.batches.resumed(steps, samples), _steps(self._cfg, self._split)
        wait(self._ahead.values())
        self._ahead = {}
        needed = self.batches.samples_after(max(self._steps, steps))
        if self._cfg.dataset.kind == "indexed" and needed > counted:  # a blend is built for a number of samples
            self._samples = open_samples(self._cfg, self._split, needed)

    def load(self, step: int) -> list[Batch]:
        """The microbatches of `step`, which counts from 1. Those for validation go up to `train.eval_iters`."""
        fields = self._ahead[step].result() if step in self._ahead else self._read(step)
        host = torch.from_numpy(fields)
        self._ahead = {}
        if self._reader and step < self._steps:
            self._ahead[step + 1] = self._reader.submit(self._read, step + 1)
        if self._device.type == "cuda":
            host = host.pin_memory()
        tokens, labels, *masked = host.to(self._device, non_blocking=True)
        if self.masks:
            return self._masked(self.masks, [tokens, labels, masked[0], masked[1].float()], fields[-1], masked[2])
        shared = {"position_ids": self._position_ids, "loss_mask": self._loss_mask, **self._packing}
        return [{"tokens": x, "labels": y, **shared} for x, y in zip(tokens, labels, strict=True)]

    def _masked(
        self,
        masks: DocumentMasks,
        fields: list[torch.Tensor],
        documents: npt.NDArray[np.int64],
        on_device: torch.Tensor,
    ) -> list[Batch]:
        names = ("tokens", "labels", "position_ids", "loss_mask", "packed_seq_params")
        columns: list[Any] = fields
        if self._cfg.dataset.reset_attention_mask:
            columns = [*(field.flatten(1)[:, None] for field in fields), masks.packed(documents, on_device)]
        return [dict(zip(names, values, strict=False)) | self._packing for values in zip(*columns, strict=True)]

    def _read(self, step: int) -> npt.NDArray[np.int64]:
        first = self.batches.samples_after(step - 1)
        # Data-parallel ranks take microbatches in turn, so a microbatch holds the same samples under any layout.
        numbers = np.arange(first, first + self.batches.size_after(first)).reshape(-1, *self._turns)[:, self._turn]
        ids = np.array([[self._samples[int(number)] for number in row] for row in numbers], dtype=np.int64)
        fields = [ids[..., :-1], ids[..., 1:], *(self.masks.per_token(ids[..., :-1]) if self.masks else ())]
        return np.ascontiguousarray([field[..., self._columns] for field in fields])


def _context_parallel_columns(seq_length: int, size: int, rank: int) -> npt.NDArray[np.int64]:
    """A rank's positions: one early and one late piece, so that causal attention costs every rank the same."""
    positions = np.arange(seq_length)
    if size == 1:
        return positions
    return positions.reshape(2 * size, -1)[[rank, 2 * size - 1 - rank]].reshape(-1)


def iterators(microbatches: list[Batch], chunks: int) -> list[Iterator[Batch]]:
    """Each model chunk of an interleaved pipeline goes through the microbatches by itself."""
    return [iter(microbatches) for _ in range(chunks)]
