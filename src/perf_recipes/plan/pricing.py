"""From amounts of work to seconds, by the fitted constants.

Only arithmetic touches a constant, so that the fit can pass arrays of them through the same code.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from perf_recipes.config import GPUS
from perf_recipes.model.spec import Block
from perf_recipes.plan.hardware import Hardware, Load
from perf_recipes.plan.workload import Workload

Constants = Mapping[str, float]
FIT_FILE = Path(__file__).with_name("constants.json")
FIT_VERSION = 1
PARTS = {
    "matmuls": "matmuls",
    "attention": "attention",
    "memory_bound": "memory-bound work",
    "host": "waiting for the host",
    "tp": "tensor-parallel traffic",
    "cp": "context-parallel traffic",
    "ep": "expert-parallel traffic",
    "pp": "pipeline traffic",
    "dp": "data-parallel traffic",
    "offload": "offloading",
    "bubble": "pipeline bubble",
    "stragglers": "waiting for slow ranks",
    "optimizer": "optimizer",
}
"""The parts of a step, with their names in words. Traffic counts only where nothing hides it."""

_ROUTED_TRAFFIC = ("routing", "split_quantizing", "expert_bias", "fused_bias")
_LOCKSTEP = 0.5
"""An interleaved pipeline's pace lies between its heaviest rank and the heaviest stage of each round of chunks."""


@functools.cache
def fitted() -> dict[str, Any]:
    """What `benchmarks/fit_constants.py` wrote: the constants, their held-out error and the evidence behind them."""
    document: dict[str, Any] = json.loads(FIT_FILE.read_text(encoding="utf-8"))
    return document


def measured_as(hardware: Hardware) -> str:
    """The GPU whose constants a system takes: itself, or else the last measured one of its architecture, or of all."""
    measured = [name for name in GPUS if name in fitted()["evidence"]["precisions"]]
    alike = [name for name in measured if GPUS[name].architecture == hardware.gpu.architecture]
    newest = max(alike or measured, key=lambda name: (GPUS[name].compute_capability, GPUS[name].bf16_tflops))
    return hardware.name if hardware.name in measured else newest


class CostModel:
    """The constants as they apply to one system under one release of the software, by default the newest."""

    def __init__(self, hardware: Hardware, constants: Constants | None = None, release: str | None = None) -> None:
        self.k: Constants = fitted()["constants"] if constants is None else constants
        self.gpu = hardware.name if f"matmul.{hardware.name}" in self.k else measured_as(hardware)
        self.host = "grace" if hardware.gpu.nvlink_domain > hardware.gpu.gpus_per_node else "x86"
        self.age = self.k.get(f"release.{release}", 1.0)
        self.moe_age = self.k.get(f"moe_release.{release}", 1.0)

    def block(self, work: Load, overlapped: frozenset[str], load_spread: float) -> dict[str, float]:
        """The seconds of one block for one microbatch, by part."""
        k, age = self.k, self.age
        dense, experts = self._matmuls(work, "matmul"), self._matmuls(work, "grouped", "fused")
        matmuls = dense + experts + work["operands"] * k["operands_exposed"]
        exact = (
            work["attention"] + work["attention.fp8"] / k["fp8_attention_gain"] + work["softmax"] * k["softmax_flops"]
        )
        attention = exact / k[f"attention.{self.gpu}"] + work["scores"] / k["hbm"]
        routed = sum(work[name] * k[f"{name}_cost"] for name in _ROUTED_TRAFFIC if name in work)
        streamed = work["elementwise"] + work["quantizing"] * k["quantizing_cost"] + routed
        memory_bound = streamed / k["hbm"] + work["scan"] / k[f"scan.{self.gpu}"] + work["kernels"] * k["kernel_s"]
        parts = {"matmuls": matmuls * age, "attention": attention * age, "memory_bound": memory_bound * age}
        busy = sum(parts.values())
        windows = {"tp": parts["matmuls"], "cp": parts["attention"], "ep": busy, "dp": busy}
        for kind in ("tp", "cp", "ep", "pp", "dp"):
            if f"{kind}.calls" in work:
                parts[kind] = self.transfer(work, kind)
                if kind in overlapped or kind == "dp":
                    unhidden = k["unhidden.ep_network" if kind == "ep" and work["ep.network"] else f"unhidden.{kind}"]
                    parts[kind] = _exposed(parts[kind], unhidden, windows.get(kind))
        if work["handovers"]:  # The host's schedule stops at each stage's edge, even if the transfer is hidden.
            parts["pp"] = parts["pp"] + k["handover_s"]
        device, launch_s = sum(parts.values()), k[f"launch_s.{self.host}"]
        # After reading the token counts, the host has nothing queued, and the GPU idles while it catches up.
        behind = sum(work[name] * k[f"{name}_cost"] for name in ("host_reads", "expert_launches"))
        parts["host"] = _slower(device, launch_s * work["launches"]) - device + launch_s * behind * self.moe_age
        if load_spread and "routing" in work:  # Every rank waits for the busiest, which a token budget bounds.
            uneven = k["imbalance" if work["host_reads"] else "budgeted_imbalance"] * load_spread
            parts["stragglers"] = uneven * (experts + routed / k["hbm"] + self.transfer(work, "ep"))
            parts["host"] = parts["host"] + launch_s * work["host_reads"] * k["new_shapes_cost"]
        return parts

    def transfer(self, work: Load, kind: str) -> float:
        """The whole time of one kind of communication: a latency for each step, and its bytes (Hockney 1994)."""
        k = self.k
        if kind == "ep":
            moving = _slower(work["ep.nvlink"] / k["dispatch_nvlink"], work["ep.network"] / k["dispatch_network"])
            return (moving + work["ep.calls"] * k["dispatch_s"]) * self.moe_age
        moving = work[f"{kind}.nvlink"] / k["nvlink"] + work[f"{kind}.network"] / k["network"]
        return moving + work[f"{kind}.calls"] * k["collective_s"]

    def orthogonalizing(self, update: Load) -> float:
        """Muon's matmuls, and what tensor-parallel ranks exchange for them."""
        return self._matmuls(update, "matmul") + (self.transfer(update, "muon") if "muon.calls" in update else 0.0)

    def straggling(self, num_gpus: int) -> float:
        """The share of time lost to the slowest of so many GPUs."""
        return self.k["straggling"] * math.log2(num_gpus)

    def _matmuls(self, work: Load, *kinds: str) -> float:
        seconds = 0.0
        for name, amount in work.items():
            if name.startswith(kinds):
                kind, _, precision = name.partition(".")
                efficiency = self.k.get(f"{precision}.{self.gpu}", 1.0) * self.k.get(f"{kind}_experts", 1.0)
                seconds = seconds + amount / efficiency
        return seconds / self.k[f"matmul.{self.gpu}"]


def block_seconds(workload: Workload, costs: CostModel) -> dict[Block, dict[str, float]]:
    """Each block's seconds for one microbatch, by part."""
    return {
        block: costs.block(work, workload.overlapped, workload.load_spread) for block, work in workload.blocks.items()
    }


def step_parts(workload: Workload, costs: CostModel) -> dict[str, float]:
    """The seconds of a step by part, on the average GPU. They add up to the step time."""
    k, ranks, microbatches = costs.k, workload.ranks, workload.microbatches
    priced, parts, offloading = block_seconds(workload, costs), dict.fromkeys(PARTS, 0.0), 0.0
    for block, own in priced.items():
        runs = microbatches * sum(stage[block] for stage in workload.stages) / ranks
        offloading += runs * workload.blocks[block]["offload"]
        for name, seconds in own.items():
            parts[name] = parts[name] + runs * seconds
    working = sum(parts.values())
    if ranks > 1:
        parts["bubble"] = pipeline_seconds(stage_seconds(workload, priced), ranks, microbatches) - working
    if offloading:  # One layer's tensors travel while the next layers run.
        parts["offload"] = _exposed(offloading / k["host_link"], k["unhidden.offload"], working)
    # Replicas that route other tokens drift apart like random walks, and the step ends with the last of them.
    drift = workload.load_spread * math.sqrt(2 * math.log(workload.replicas[1]) / microbatches)
    parts["stragglers"] = parts["stragglers"] + working * (costs.straggling(workload.num_gpus) + k["drift"] * drift)
    # Gradients are reduced during the last backward pass, and weights gathered during the first forward pass.
    window = working / microbatches * max(min(ranks, microbatches) * (1 - ranks / len(workload.stages)), 1)
    for kind, share in (("reduce", 2 / 3), ("gather", 1 / 3)):
        if f"{kind}.calls" in workload.update:
            seconds = costs.transfer(workload.update, kind)
            hidden = kind in workload.overlapped
            parts["dp"] = parts["dp"] + (_exposed(seconds, k["unhidden.dp"], share * window) if hidden else seconds)
    update = workload.update
    # The last bucket goes round its ring in the open; and rings that leave a domain at every hop crowd the switches.
    parts["dp"] = parts["dp"] + k["ring_hop_s"] * workload.replicas[0] + k["congestion"] * update["congested"]
    updating = update["optimizer"] + update["optimizer_offload"] + update["buffers"] * k["buffers_cost"]
    parts["optimizer"] = updating / k["hbm"] + k["step_s"] + costs.orthogonalizing(update)
    return parts


def stage_seconds(workload: Workload, priced: Mapping[Block, Mapping[str, float]]) -> list[float]:
    """Each stage's time for one microbatch, forward and backward."""
    seconds = {block: sum(parts.values()) for block, parts in priced.items()}
    contents = [tuple(stage.items()) for stage in workload.stages]
    distinct = {held: sum(count * seconds[block] for block, count in held) for held in dict.fromkeys(contents)}
    return [distinct[held] for held in contents]


def pipeline_seconds(stages: list[float], ranks: int, microbatches: int) -> float:
    """The length of a 1F1B schedule: every microbatch at the pace of the slowest, then filling and draining."""
    rounds = [stages[start : start + ranks] for start in range(0, len(stages), ranks)]
    loads = [sum(stages[rank::ranks]) for rank in range(ranks)]
    heaviest = _largest(loads)
    pace = heaviest + _LOCKSTEP * (sum(map(_largest, rounds)) - heaviest)
    return microbatches * pace + (sum(loads) - heaviest) / len(rounds)


def _largest(values: Iterable[float]) -> float:
    return functools.reduce(lambda a, b: a if a is b else (a + b + abs(a - b)) / 2, values)


def _slower(first: float, second: float) -> float:
    """The time of two things that run side by side, each in bursts: a little over the longer."""
    first, second = first * first, second * second
    longer: float = ((first * first + second * second) ** 0.5) ** 0.5
    return longer


def _exposed(seconds: float, unhidden: float, window: float | None) -> float:
    """What a transfer adds beside `window` seconds of computation: a share that it always takes, and any excess."""
    share = unhidden / (1 + unhidden)
    return share * seconds + (0.0 if window is None else _slower(window, (1 - share) * seconds) - window)
