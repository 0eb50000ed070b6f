"""Tokens and FLOPs per second, and their share of the GPU's peak."""

from dataclasses import dataclass

from perf_recipes.config import GPUS, flops_per_token
from perf_recipes.config.gpus import GpuName
from perf_recipes.report.inputs import Run
from perf_recipes.results.timing import Timing, mean_batch


@dataclass(slots=True)
class Rates:
    """Each is for one GPU, at the steady step time."""

    tokens_per_s: float | None = None
    tflops: float | None = None
    logged_tflops: float | None = None
    mfu: float | None = None
    peak: str | None = None
    """What the MFU is a share of."""
    impossible: str | None = None
    """Why a TFLOP/s figure was thrown out."""


def rates_of(run: Run, timing: Timing | None) -> Rates:
    """FLOPs are counted from the config where there is one, and otherwise taken from the log."""
    rates = Rates()
    if timing is None:
        return rates
    step_s = timing.step_s
    if (batch := mean_batch(timing.counted) or run.global_batch_size) and run.seq_length and run.num_gpus:
        rates.tokens_per_s = batch * run.seq_length / step_s / run.num_gpus
    if work := [point.tflops * point.seconds for point in timing.counted if point.tflops]:
        rates.tflops = rates.logged_tflops = sum(work) / len(work) / step_s
    same_model = not any(key.startswith("model.") for key in run.contradictions)
    if run.config and same_model and rates.tokens_per_s:
        rates.tflops = flops_per_token(run.config) * rates.tokens_per_s / 1e12
    most = max(gpu.tflops("nvfp4") for name, gpu in GPUS.items() if run.gpu in (None, name))
    peak, precision = _peak(run.gpu, run.precision) if run.gpu else (None, "")
    limit = peak if peak and run.precision else most
    if rates.tflops and rates.tflops > limit:
        device = f"{run.gpu} in {precision}" if limit == peak else run.gpu or "any GPU"
        rates.impossible = f"{rates.tflops:,.1f} TFLOP/s per GPU exceeds the peak of {device} ({limit:,})"
        rates.tflops = None
    if rates.tflops and peak and rates.tflops <= peak:
        rates.mfu, rates.peak = rates.tflops / peak, f"{run.gpu}'s dense {precision} peak of {peak:,} TFLOP/s"
    return rates


def _peak(gpu: GpuName, precision: str | None) -> tuple[float, str]:
    if precision == "nvfp4" and GPUS[gpu].fp4_tflops:
        return GPUS[gpu].tflops("nvfp4"), "FP4"
    name = "fp8" if (precision or "").startswith("fp8") else "bf16"
    return GPUS[gpu].tflops(name), name.upper()
