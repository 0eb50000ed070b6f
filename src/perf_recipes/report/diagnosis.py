"""What a reader must know before trusting a figure, and why a run may be slow. Nothing here changes a verdict."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from perf_recipes import catalog
from perf_recipes.config.values import show
from perf_recipes.describe import differences
from perf_recipes.published_runs import is_reduced
from perf_recipes.report.inputs import Run
from perf_recipes.report.rates import Rates
from perf_recipes.resolve import resolve
from perf_recipes.results.folder import NO_EFFECT_ON_SPEED
from perf_recipes.results.timing import Point, Timing, mean_batch, measure, warm_up_steps

_DRIFT, _DATA_WAIT, _BEHIND, _LISTED = 0.05, 0.1, 0.9, 12
_SLOW_WHEN_ON = ("CUDA_LAUNCH_BLOCKING", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SHM_DISABLE")


class Finding(NamedTuple):
    kind: str
    text: str


def labels(run: Run) -> Iterator[Finding]:
    """The ways in which the run is not the real thing."""
    cfg, history = run.config, run.history
    forced = history.settings.get("moe_router_force_load_balancing", "").lower() == "true"
    if forced or (cfg and cfg.model.num_moe_experts and cfg.model.moe_router_force_load_balancing):
        yield Finding(
            "forced_routing",
            "Forced routing: expert load is balanced artificially, so training with real routing is usually slower.",
        )
    if (cfg and (cfg.target.proxy or is_reduced(cfg))) or "proxy" in history.remarks:
        yield Finding("proxy", "Proxy: a reduced model, whose speed does not represent the full model.")
    if (cfg and cfg.target.backend == "portable") or "portable" in history.remarks:
        where = " on CPUs, so per GPU means per rank" if " on CPU" in history.remarks.get("portable", "") else ""
        yield Finding("portable_backend", f"Portable backend: PyTorch's kernels{where}.")
    if "emulated" in (how := history.remarks.get("quantization", "")):
        yield Finding(
            "emulated_precision",
            f"Emulated precision: {how.rpartition(': ')[2].strip()}. The loss shows the format's rounding; the speed "
            "is not the format's.",
        )


def diagnose(run: Run, timing: Timing | None, rates: Rates) -> Iterator[Finding]:
    """Only what the evidence shows."""
    history = run.history
    for index, attempt in enumerate(history.attempts[:-1][:_LISTED], 1):
        cause = attempt.failure or attempt.stopped or ("it had finished" if attempt.done else "the log gives no cause")
        where = f"after step {attempt.points[-1].step}" if attempt.points else "before any step"
        yield Finding("restart", f"Launch {index} of {len(history.attempts)} ended {where}: {cause}.")
    yield from _earlier_settings(run)
    if history.survived:
        yield Finding("error", f"Training continued after this error: {history.survived}")
    if rates.impossible:
        yield Finding("flops", f"{rates.impossible}, so it is not reported.")
    elif rates.tflops and rates.logged_tflops and abs(rates.logged_tflops / rates.tflops - 1) > 0.02:
        yield Finding(
            "flops", f"The log counts FLOPs differently, and says {rates.logged_tflops:,.1f} TFLOP/s per GPU."
        )
    if warning := history.remarks.get("slow_rank"):
        yield Finding("slow_rank", "Slow rank" + warning.partition("slow rank")[2])
    if warning := history.remarks.get("overflow"):
        yield Finding(
            "overflow", "Steps were slowed by a MoE token capacity that was too small:" + warning.split(":", 2)[2]
        )
    yield from _sockets(run)
    behind = collections.Counter(rank for rank, share in history.slowest if share < _BEHIND)
    for rank, count in behind.most_common(1):
        if count >= max(2, len(history.slowest) / 2):
            often = f"{count} of {len(history.slowest)} reports of Megatron's straggler detector"
            yield Finding(
                "slow_rank",
                f"Slow rank: rank {rank} is below {_BEHIND:.0%} of the fastest rank's throughput in {often}.",
            )
    if timing:
        yield from _spikes(run, timing)
        yield from _drift(timing.after_warm_up)
        if history.data_wait_s and (share := statistics.median(history.data_wait_s) / timing.median_s) > _DATA_WAIT:
            yield Finding("data", f"Waiting on data: the batch-generator timer is {share:.0%} of a step.")
    yield from _settings(run)


def _sockets(run: Run) -> Iterator[Finding]:
    """NCCL names a network even for a job on one node, which does not use it."""
    remarks, cfg = run.history.remarks, run.config
    one_node = len(set(run.hosts)) == 1 if run.hosts else cfg and cfg.target.num_gpus <= cfg.target.gpus_per_node
    if "socket_channel" in remarks or ("sockets" in remarks and not one_node):
        where = remarks.get("sockets", "").partition("Socket")[2]
        yield Finding(
            "sockets",
            f"NCCL chose TCP sockets{where if where.startswith(' on ') else ''}, so traffic outside NVLink does not "
            "use RDMA and is many times slower. Make the RDMA NICs available to the job, for example with `launch "
            "--cloud`.",
        )


def _earlier_settings(run: Run) -> Iterator[Finding]:
    """Each stretch is priced by its own config."""
    if run.since:
        ramped = any(attempt.ramps for attempt in run.history.attempts) and not run.earlier
        other = "another global batch" if ramped else "different settings"
        yield Finding("settings", f"Speed is measured after step {run.since} only, because earlier steps used {other}.")
    ends = [*(stretch.after for stretch in run.earlier[1:]), run.since]
    for (after, cfg), last in zip(run.earlier[:_LISTED], ends, strict=False):
        if run.config and (timing := measure(run.series_between(after, last), warm_up_steps(cfg))):
            changes = differences(cfg, run.config).items()
            told = [f"{key}={show(was)[:40]}" for key, (was, _) in changes if not key.startswith(NO_EFFECT_ON_SPEED)]
            batch = mean_batch(timing.counted) or cfg.train.global_batch_size
            rate = batch * cfg.model.seq_length / cfg.target.num_gpus / timing.step_s
            text = f"Steps {after + 1} to {last} used {', '.join(told[:_LISTED])}, and ran at {rate:,.0f} tokens/s/GPU."
            yield Finding("settings", text)


def _spikes(run: Run, timing: Timing) -> Iterator[Finding]:
    """A collection costs too little to be a stall, so smaller spikes are looked at too, if they come regularly."""
    cfg, median = run.config, timing.median_s
    points = timing.after_warm_up
    spikes = [point for point in points if point.seconds - median > max(median / 20, 6 * timing.sigma_s)]
    saves = {save.step for attempt in run.history.attempts for save in attempt.saves}
    stated = run.history.whole("manual_gc_interval") or 0
    gc_every = cfg.train.manual_gc * cfg.train.manual_gc_interval if cfg else stated
    suspects: dict[str, Callable[[Point], bool]] = {
        "follow a checkpoint save. Save less often, or to faster storage": (
            lambda point: point.step - point.count in saves or point.step - 1 in saves
        ),
        f"line up with garbage collection. Raise train.manual_gc_interval from {gc_every}": (
            lambda point: bool(gc_every) and (point.step % gc_every < point.count or point.step % gc_every == 1)
        ),
    }
    for cause, applies in suspects.items():
        hits, chances = [point for point in spikes if applies(point)], sum(map(applies, points))
        if len(hits) >= max(2, chances / 2) and chances <= len(points) / 2:
            yield Finding("spikes", f"Slow steps ({_steps(hits)}) {cause}.")
            spikes = [point for point in spikes if not applies(point)]
    gaps = collections.Counter(b.step - a.step for a, b in itertools.pairwise(spikes))
    if len(spikes) >= 4 and (top := gaps.most_common(1)[0])[1] >= 0.75 * gaps.total() and top[0] > spikes[0].count:
        text = f"Slow steps come every {top[0]} steps ({_steps(spikes)}). Look for a task with that period."
        yield Finding("spikes", text)
    elif stalls := [point for point in spikes if timing.is_stall(point)]:
        worst = max(stalls, key=lambda point: point.seconds)
        lost = sum(point.total_s - median * point.count for point in stalls)
        text = (
            f"Stalls cost {lost:,.1f} s. The worst, at step {worst.step}, was {worst.seconds / median:.1f}x the median."
        )
        yield Finding("stalls", text)


def _steps(points: Sequence[Point]) -> str:
    return ", ".join(str(point.step) for point in points[:4]) + f" and {len(points) - 4} more" * (len(points) > 4)


def _drift(points: Sequence[Point]) -> Iterator[Finding]:
    """The last quarter against the first, where hardly any of their steps overlap."""
    if (size := len(points) // 4) < 5:
        return
    early, late = (statistics.quantiles([p.seconds for p in part]) for part in (points[:size], points[-size:]))
    if abs(change := late[1] / early[1] - 1) > _DRIFT and (late[0] > early[2] or late[2] < early[0]):
        hint = "Check clocks, temperatures and other load" if change > 0 else "The run had not reached steady state"
        yield Finding("drift", f"Step time drifts by {change:+.0%} from the first quarter to the last. {hint}.")


def _settings(run: Run) -> Iterator[Finding]:
    if slow := [name for name in _SLOW_WHEN_ON if run.environment.get(f"env_vars.{name}") == "1"]:
        yield Finding("environment", f"{' and '.join(f'{name}=1' for name in slow)} was set, which slows training.")
    cfg = run.config
    if not cfg or cfg.target.proxy or all(recipe.name != cfg.target.recipe for recipe in catalog.list_recipes()):
        return
    changed = differences(resolve([str(cfg.target.recipe)], environ={}).config, cfg)
    for key, value in run.environment.items():
        if key.startswith("env_vars.") and cfg.get(key) is not None and str(cfg.get(key)) != value:
            changed[key] = cfg.get(key), value
    for kind, noun in (("settings", "Settings"), ("environment", "Environment variables")):
        keys = [key for key in changed if key.startswith("env_vars.") == (kind == "environment")]
        keys = [key for key in keys if not key.startswith(("target.", *NO_EFFECT_ON_SPEED))]
        if told := [f"{key}={show(changed[key][1])[:40]} (recipe {show(changed[key][0])[:40]})" for key in keys]:
            more = f" and {len(told) - _LISTED} more" * (len(told) > _LISTED)
            yield Finding(kind, f"{noun} that differ from the recipe: {', '.join(told[:_LISTED])}{more}.")
