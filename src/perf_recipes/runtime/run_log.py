"""What a run prints and stores.

Lines are in Megatron's format and in UTC, so that tools which read Megatron's logs read ours. As there, the last
rank prints the steps and the first rank everything else. The first rank alone writes the run folder, which therefore
needs no shared file system.
"""

import contextlib
import datetime
import itertools
import json
import math
import os
import statistics
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from perf_recipes.config import ConfigContainer, data_parallel_size, flops_per_token, to_yaml
from perf_recipes.credentials import masked
from perf_recipes.errors import RunStopped, TrainingError
from perf_recipes.files.writing import replace_text
from perf_recipes.results.folder import CONFIG, ENVIRONMENT, LOG, METRICS
from perf_recipes.runtime import provenance, run_folder
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.record import PeakMemory, StepRecord


def _stamped(text: str) -> str:
    return f"[{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M:%S.%f}] {text}"


def start_line(cfg: ConfigContainer) -> str:
    """The line by which log readers know that a job has begun."""
    model = cfg.model
    return (
        f"using world size: {cfg.target.num_gpus}, data-parallel size: {data_parallel_size(cfg)}, "
        f"context-parallel size: {model.context_parallel_size}, "
        f"expert-model-parallel size: {model.expert_model_parallel_size}, "
        f"tensor-model-parallel size: {model.tensor_model_parallel_size}, "
        f"pipeline-model-parallel size: {model.pipeline_model_parallel_size}"
    )


def step_line(cfg: ConfigContainer, records: Sequence[StepRecord]) -> str:
    """The line for the last of `records`, with time and losses averaged over them."""
    last, batch = records[-1], statistics.fmean(record.global_batch_size for record in records)
    seconds = statistics.fmean(record.step_s for record in records)
    fields = [
        f"iteration {last.step:8d}/{cfg.train.train_iters:8d}",
        f"consumed samples: {last.consumed_samples:12d}",
        f"elapsed time per iteration (ms): {seconds * 1e3:.1f}",
    ]
    if cfg.logger.log_throughput:
        tflops = flops_per_token(cfg) * batch * cfg.model.seq_length / (seconds * cfg.target.num_gpus * 1e12)
        fields.append(f"throughput per GPU (TFLOP/s/GPU): {tflops:.{1 if tflops >= 10 else 4}f}")
    fields += [
        f"learning rate: {last.learning_rate:.6E}",
        f"global batch size: {last.global_batch_size:5d}",
        f"lm loss: {_mean([record.loss for record in records])}",
        *(f"{name}: {_mean([record.other_losses[name] for record in records])}" for name in last.other_losses),
        f"grad norm: {last.grad_norm:.3f}",
        *(f"{name}: {round(value, 3)}" for name, value in last.statistics.items()),
        f"number of skipped iterations: {sum(record.skipped for record in records):3d}",
        f"number of nan iterations: {sum(not record.finite for record in records):3d}",
    ]
    return " | ".join(fields) + " |"


def _timers_line(records: Sequence[StepRecord]) -> str:
    means = {name: statistics.fmean(record.timers_s[name] for record in records) for name in records[-1].timers_s}
    return " | ".join(["times on rank 0 (ms)", *(f"{name}: {seconds * 1e3:.2f}" for name, seconds in means.items())])


def _memory_line(step: int, memory: PeakMemory, host: str) -> str:
    held = "resident" if memory.reserved_gib is None else f"allocated, {memory.reserved_gib:.3f} GiB reserved"
    return f"peak memory after step {step}: {memory.allocated_gib:.3f} GiB {held}, on rank {memory.rank} ({host})"


def _hosts_line(hosts: Sequence[str]) -> str:
    runs = [(host, list(ranks)) for host, ranks in itertools.groupby(range(len(hosts)), hosts.__getitem__)]
    spans = (f"{ranks[0]}{f'-{ranks[-1]}' * (len(ranks) > 1)} {host}" for host, ranks in runs)
    return f"hosts by rank: {', '.join(spans)}"


def _mean(losses: list[float]) -> str:
    return f"{sum(losses) / len(losses):.6E}".replace("NAN", "nan").replace("INF", "inf")


class RunLog:
    """One rank's share of printing and storing. Get one from `opened`."""

    def __init__(
        self, cfg: ConfigContainer, ranks: Ranks, folder: Path, log: TextIO | None, metrics: TextIO | None
    ) -> None:
        self._cfg, self._ranks, self._log, self._metrics = cfg, ranks, log, metrics
        self._unlogged: list[StepRecord] = []
        self._hosts: Sequence[str] = ()
        self._environment: dict[str, Any] | None = None
        self._described = False
        self.folder, self.run_id = folder, ""

    def describe(self, *, resuming: bool) -> None:
        """Store the config and the environment. A launch that resumes replaces them only once it has taken a step."""
        self.run_id = (resuming and run_folder.run_id(self.folder)) or uuid.uuid4().hex
        self._environment = provenance.describe(self._cfg) | {"run_id": self.run_id}
        if not (resuming and (self.folder / CONFIG).exists()):
            self._store_description()

    def _store_description(self) -> None:
        if self._environment:
            replace_text(self.folder / CONFIG, to_yaml(self._cfg))
            replace_text(self.folder / ENVIRONMENT, json.dumps(self._environment, indent=2) + "\n")
        self._described = True

    def event(self, text: str) -> None:
        """One line with the time."""
        self._write(_stamped(text), show=self._ranks.is_first)

    def warning(self, text: str) -> None:
        """Something that only this rank may know, so it prints it whichever rank it is."""
        self._write(_stamped(f"warning: {text}"), show=True)

    def hosts(self, hosts: Sequence[str]) -> None:
        """Each rank's host name, which is known once the ranks have met."""
        self._hosts = hosts
        self.event(_hosts_line(hosts))
        self._add_to_environment("hosts", hosts)

    def network(self, nodes: Mapping[str, Sequence[str]]) -> None:
        """The nodes by the network that NCCL chose there. The line has NCCL's own words, which `report` looks for."""
        for name, names in nodes.items():
            more = f" and {len(names) - 8} more" * (len(names) > 8)
            self.event(f"NCCL: Using network {name} on {', '.join(names[:8])}{more}")
        self._add_to_environment("nccl_network", nodes)

    def quantization(self, how: str) -> None:
        """Whether the portable backend's quantized matmuls are native or emulated."""
        self.event(f"quantized matmuls: {how}")
        self._add_to_environment("quantization", how)

    def user_code(self, parts: Mapping[str, str]) -> None:
        """What the run uses that its config does not tell."""
        for part, words in parts.items():
            self.event(f"custom {part}: {words}")
        if parts:
            self._add_to_environment("custom", parts)

    def _add_to_environment(self, key: str, value: object) -> None:
        if self._environment:
            self._environment[key] = value
            if self._described:
                self._store_description()

    def text(self, lines: Sequence[str]) -> None:
        """Lines as they are."""
        for line in lines:
            self._write(line, show=self._ranks.is_first)

    def begin_after(self, steps: int) -> None:
        """Drop the metrics of later steps, which this run will take again. The log keeps both tries."""
        if self._metrics:
            run_folder.cut_metrics(self.folder, steps)

    def step(self, record: StepRecord, *, last: bool = False) -> None:
        """`last` ends an interval of `logger.log_interval` early."""
        if not self._described:
            self._store_description()
        self._unlogged.append(record)
        if last or record.step % self._cfg.logger.log_interval == 0:
            self.end_interval()

    def end_interval(self) -> None:
        """The line for the steps that have none yet."""
        if not self._unlogged:
            return
        if self._ranks.is_last or self._log:
            self._write(_stamped(step_line(self._cfg, self._unlogged)), show=self._ranks.is_last)
        if self._unlogged[-1].timers_s:
            self.event(_timers_line(self._unlogged))
        self._unlogged.clear()

    def store(self, record: StepRecord, validation_loss: float | None, memory: PeakMemory | None = None) -> None:
        """The step's line of `metrics.jsonl`."""
        if memory:
            self.event(_memory_line(record.step, memory, self._hosts[memory.rank]))
        if validation_loss is not None:
            perplexity = math.exp(min(validation_loss, 20))
            line = f"lm loss value: {validation_loss:.6E} | lm loss PPL: {perplexity:.6E} |"
            self._write(_stamped(f"validation loss at iteration {record.step} | {line}"), show=self._ranks.is_last)
        if self._metrics:
            print(run_folder.metrics_line(record, validation_loss, memory), file=self._metrics, flush=True)

    def sync(self) -> None:
        if self._metrics:
            os.fsync(self._metrics.fileno())

    def failure(self, cause: str) -> None:
        """Store why the run ends. Rank 1 does so when the cause is rank 0's silence, if it can see the folder."""
        line = _stamped(f"run failed: {masked(cause)}") + "\n"
        deputy = self._ranks.rank == 1 and "No answer from" in cause and " 0 (" in cause
        if (self._ranks.is_first or deputy) and (self.folder / LOG).exists():
            with contextlib.suppress(OSError), (self.folder / LOG).open("a", encoding="utf-8") as file:
                file.write(line)

    def _write(self, text: str, *, show: bool) -> None:
        line = masked(text) + "\n"  # one write, so that ranks which share a terminal do not cut each other's lines
        if show:
            print(line, end="", flush=True)
        if self._log:
            print(line, end="", file=self._log, flush=True)


@contextlib.contextmanager
def opened(cfg: ConfigContainer, ranks: Ranks, folder: Path, *, resuming: bool = False) -> Iterator[RunLog]:
    """Begin the run folder or, when `resuming`, go on in it. Any error that ends the run is noted in its log."""
    with contextlib.ExitStack() as files:
        if ranks.is_first:
            archive = None if resuming else run_folder.make_room(folder)
            text, metrics = (files.enter_context(_appending(folder / name)) for name in (LOG, METRICS))
            log = RunLog(cfg, ranks, folder, text, metrics)
            log.describe(resuming=resuming)
            log.event(f"run folder: {folder}" + (f" (the previous run was moved to {archive})" if archive else ""))
        else:
            log = RunLog(cfg, ranks, folder, None, None)
        try:
            yield log
        except RunStopped:
            raise
        except BaseException as error:
            log.failure(str(error) if isinstance(error, TrainingError) else f"{type(error).__name__}: {error}")
            raise


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[TextIO]:
    file = path.open("a", encoding="utf-8")
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # every line is flushed, so a full disk has been reported already
            file.close()
