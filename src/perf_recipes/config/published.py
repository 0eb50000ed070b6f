"""Pretraining throughput that NVIDIA has published, for the models that have recipes here.

The figures are from Megatron-Bridge's performance summaries for containers 25.09 to 26.08, and from NVIDIA's
DeepSeek-V3 WorkloadRun guide (Copyright NVIDIA Corporation, Apache License 2.0). Only tokens per second are kept,
because the published TFLOP/s rest on FLOP counts that changed between releases. A plain "FP8" is taken to be current
scaling.
"""

import csv
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROXY_CHANGES = {"model.hidden_size": 1024, "model.kv_channels": 64}
"""How the model of the `proxy` variant differs from DeepSeek-V3."""

_TEXT = ("model", "gpu", "precision", "container", "variant", "note")


@dataclass(frozen=True, slots=True)
class Published:
    """One result. It came from its container's own recipe, which may differ from the recipe here."""

    model: str
    gpu: str
    num_gpus: int
    precision: str
    container: str
    """The version of NVIDIA's NeMo container."""
    seq_length: int
    global_batch_size: int
    micro_batch_size: int
    tp: int
    pp: int
    cp: int
    vp: int | None
    ep: int
    fsdp: int | None
    """The size of Megatron-FSDP's shard group: 0 for off, `None` for not stated."""
    tokens_per_s_per_gpu: int
    variant: str
    """Empty for the model as its recipes have it; else `without MTP`, `with token dropping` or `proxy`."""
    note: str

    @property
    def release(self) -> tuple[int, ...]:
        """The container's version, for sorting."""
        return tuple(map(int, self.container.split(".")))

    @property
    def words(self) -> str:
        """The figure with its unit and its container."""
        return f"{self.tokens_per_s_per_gpu:,} tokens/s/GPU (NeMo {self.container})"

    @property
    def step_s(self) -> float:
        """The step time that the rate implies."""
        return self.global_batch_size * self.seq_length / (self.tokens_per_s_per_gpu * self.num_gpus)


@functools.cache
def published_results() -> tuple[Published, ...]:
    """Every result. Among those of one model, system and precision, the newest container is first."""
    lines = Path(__file__).with_suffix(".csv").read_text(encoding="utf-8").splitlines()
    rows: list[dict[str, Any]] = [
        {key: text if key in _TEXT else int(text) if text else None for key, text in row.items()}
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
    ]
    return tuple(Published(**row) for row in rows)
