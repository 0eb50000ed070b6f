"""All that one GPU can tell of the NVIDIA backend, within ten minutes and in one file. docs/nvidia.md has the method.

Without a GPU it runs through at tiny sizes, to show that it works, and reports no speed or memory.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

with warnings.catch_warnings(action="ignore"):  # Megatron-Core warns of each optional library that is absent
    import peers
    import torch
    import whole_loops
from comparison import peer
from turns import Loop, Result, Rules, stepping, take_turns

from perf_recipes.checks import check
from perf_recipes.cli.status import exit_status
from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError, RunStopped
from perf_recipes.plan import plan
from perf_recipes.rehearsal import wheel
from perf_recipes.rehearsal.processes import Job, RehearsalError, run_jobs
from perf_recipes.resolve import Resolution, needs, resolve
from perf_recipes.runtime import machine, train
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing

FORMAT_VERSION = 1
OURS, BRIDGE, TITAN, TRANSFORMERS = "perf-recipes", "Megatron-Bridge", "torchtitan", "Transformers"
# Fewer layers, experts and words let four loops share 80 GB. Every layer keeps its width.
_SHARED = """-ng 1 -ms 1000 -tp 1 -pp 1 -cp 1 -mb 1 -gb 8 --num_layers 2 --cuda_graph_impl none model.vocab_size=8192
    optimizer.lr=1e-6 optimizer.min_lr=1e-6"""
_EXPERTS = """-ep 1 model.num_moe_experts=32 model.moe_token_dispatcher_type=alltoall
    model.moe_router_force_load_balancing=false"""
MODELS = {
    "dense, BF16": "llama3_8b_pretrain_8gpu_h100_bf16",
    "MoE, BF16": f"qwen3_30b_a3b_pretrain_16gpu_h100_bf16 {_EXPERTS}",
    "dense, FP8": "llama3_8b_pretrain_8gpu_h100_fp8cs",
    "MoE, FP8": f"qwen3_30b_a3b_pretrain_16gpu_h100_fp8cs {_EXPERTS}",
}
_TINY = "--proxy local -ms 1000 -sl 32 -gb 2 -mb 1 --num_layers 1 model.moe_router_force_load_balancing=false"
_LIMIT_S, _FOR_EACH_MODEL_S = 570, 110
_RESUMED_LOSS_TOLERANCE = 1e-3


def resolution(model: str, on_gpu: bool, more: str = "") -> Resolution:
    recipe, *overrides = MODELS[model].split()
    if not on_gpu:
        return resolve([recipe, *f"{_TINY} {more}".split()])
    overrides += ["model.gradient_accumulation_fusion=false"] * (needs.APEX not in Software.here().versions)
    return resolve([recipe, *_SHARED.split(), *overrides, *more.split()])


def _loops(cfg: ConfigContainer, on_gpu: bool, compiled: bool) -> dict[str, Loop]:
    loops: dict[str, Loop] = {OURS: whole_loops.ours} | ({BRIDGE: whole_loops.bridge} if on_gpu else {})
    if not cfg.target.recipe.endswith("bf16"):  # the others have no FP8 without further libraries
        return loops
    models = peers.peer_models(cfg)
    build, settings = next(iter(models.values()))  # fused attention and grouped experts
    builders = {TRANSFORMERS: functools.partial(build, **settings)}
    builders[TITAN] = peers.torchtitan_qwen3 if cfg.model.num_moe_experts else models[TITAN][0]
    for name, build in builders.items():
        loops[name] = functools.partial(stepping, functools.partial(peers.peer_steps, build=build, compiled=compiled))
    return loops


def speed(model: str, rules: Rules, compiled: bool) -> dict[str, Any]:
    on_gpu = rules.device == "cuda"
    check(whole := resolution(model, on_gpu=True)).raise_errors()
    cfg = resolution(model, on_gpu).config
    results = take_turns(_loops(cfg, on_gpu, compiled), cfg, rules)
    errors = {name: result.error for name, result in results.items() if result.error}
    figures = _figures(whole.config, {name: result for name, result in results.items() if not result.error})
    if on_gpu:
        return figures | {"errors": errors}
    return {"ran": list(figures["loops"]), "errors": errors | dict(_rehearsal_errors(whole.config))}


def _figures(cfg: ConfigContainer, results: dict[str, Result]) -> dict[str, Any]:
    tokens, predicted = cfg.train.global_batch_size * cfg.model.seq_length, plan(cfg)
    step_s = {name: statistics.median(result.step_s) for name, result in results.items()}
    return {
        "our_speed_over": {name: step_s[name] / step_s[OURS] for name in step_s if name != OURS and OURS in step_s},
        "predicted": {"step_s": predicted.step_s, "peak_gib": predicted.memory.peak_allocated_gib},
        "loops": {
            name: {"tokens_per_s": tokens / step_s[name], "step_s": result.step_s, "peak_gib": result.peak_mib / 1024}
            for name, result in results.items()
        },
    }


def _rehearsal_errors(cfg: ConfigContainer) -> Iterator[tuple[str, str]]:
    """The NVIDIA backend and Bridge need a GPU, so they are rehearsed, at the sizes that a GPU gets."""
    cfg = cfg.copy()
    cfg.train.update(train_iters=3, global_batch_size=2)
    jobs = [Job(cfg, 0, whole_loops.rehearsed_steps, (loop,)) for loop in ("ours", "bridge")]
    for name, steps in zip((OURS, BRIDGE), run_jobs(jobs, wheel.DEFAULT_VERSION, 2), strict=True):
        if isinstance(steps, RehearsalError) or steps < 2:
            yield f"{name}, rehearsed", str(steps) if isinstance(steps, RehearsalError) else f"it gave {steps} steps"


def round_trip(on_gpu: bool) -> dict[str, Any]:
    """Six steps unbroken, and six that save and resume after the third."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def six_steps(more: str = "") -> Resolution:
        found = resolution("dense, FP8", on_gpu, more)
        found.config.train.train_iters = 6
        found.config.optimizer.update(lr=1e-4, min_lr=1e-4)  # so that a lost optimizer state would show
        return found

    with tempfile.TemporaryDirectory() as folder:
        whole = train(six_steps(), Path(folder, "whole"))
        try:
            train(six_steps("train.exit_interval=3"), Path(folder, "cut"))
        except RunStopped:
            size = sum(path.stat().st_size for path in Path(folder, "cut").rglob("*.distcp"))
        resumed = train(six_steps(), Path(folder, "cut"))
    gap = max(abs(got.loss / wanted.loss - 1) for got, wanted in zip(resumed, whole[3:], strict=True))
    errors = {} if gap <= _RESUMED_LOSS_TOLERANCE else {OURS: "the resumed run's losses are not the unbroken one's"}
    return {"checkpoint_gib": size / 2**30, "largest_loss_gap": gap, "errors": errors}


def round_trip_and_tests(on_gpu: bool, deadline: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Neither is timed, so they run side by side."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        junit = Path(folder, "junit.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "device and unconfirmed", f"--junitxml={junit}"]
        tests = subprocess.Popen([*command, "tests/runtime"], cwd=Path(__file__).parents[1], stdout=sys.stderr)
        try:
            yield "checkpoint", pool.apply_async(round_trip, (on_gpu,)).get(max(deadline - time.monotonic(), 0))
        except Exception as error:
            yield "checkpoint", {"errors": {OURS: f"{type(error).__name__}: {error}"}}
        try:
            tests.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # it then writes what it has
            tests.wait()
        yield "device_tests", _test_results(junit, tests.returncode)


def _test_results(junit: Path, status: int) -> dict[str, Any]:
    found: dict[str, Any] = {"passed": [], "skipped": {}, "errors": {}}
    for test in ElementTree.parse(junit).iterfind(".//testcase[@name]") if junit.exists() else ():
        if (end := next((part for part in test if part.tag in ("skipped", "failure", "error")), None)) is None:
            found["passed"].append(test.get("name"))
        else:
            found["skipped" if end.tag == "skipped" else "errors"][test.get("name")] = end.get("message")
    if status not in (0, 1):
        found["errors"]["pytest"] = f"it ended early with status {status}, so some tests were not reached"
    return found


def parts(on_gpu: bool, compiled: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    deadline = time.monotonic() + (_LIMIT_S if on_gpu else 3600)
    rules = Rules("cuda", 4, 2, 7, start_together=True) if on_gpu else Rules("cpu", 1, 1, 1, start_together=True)
    for model in MODELS:
        ends = min(time.monotonic() + _FOR_EACH_MODEL_S, deadline) if on_gpu else deadline
        yield model, speed(model, dataclasses.replace(rules, deadline=ends), compiled)
    yield from round_trip_and_tests(on_gpu, deadline)


def main(args: argparse.Namespace) -> int:
    began, on_gpu = time.monotonic(), torch.cuda.is_available()
    if not machine.installed("torchtitan"):
        raise ConfigError("torchtitan is one of the peers. Install this package with its [bench] extra.")
    for model in MODELS if on_gpu else ():
        if lacking := missing(resolution(model, on_gpu).config, Software.here()):
            raise ConfigError(lacking[0].message)
    peer.folder()  # any download comes before the clock matters
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    multiprocessing.set_forkserver_preload(["peers", "whole_loops"])
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "gpu": torch.cuda.get_device_name() if on_gpu else None,
        "versions": {name: machine.version_of(name) for name in ("torch", needs.ENGINE, "torchtitan", "transformers")},
        "parts": {},
    }
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name, part in parts(on_gpu, not args.no_compile):
        results["parts"][name], results["seconds"] = part, time.monotonic() - began
        args.out.write_text(json.dumps(results, indent=2) + "\n", "utf-8")  # a run that is cut short keeps its parts
        ratios = [f"{ratio:.3f}x {other}" for other, ratio in part.get("our_speed_over", {}).items()]
        failures = [f"FAILED {what}: {why}" for what, why in part["errors"].items()]
        print(f"{name}: {'; '.join(ratios + failures) or 'no failure'}", flush=True)
    print(f"Wrote {args.out}." + " No GPU is visible: this was a run-through, and measured nothing." * (not on_gpu))
    return int(any(part["errors"] for part in results["parts"].values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-bench.json"), help="the results file")
    parser.add_argument("--no-compile", action="store_true", help="run the peers without torch.compile")
    arguments = parser.parse_args()
    sys.exit(exit_status(lambda: main(arguments)))
