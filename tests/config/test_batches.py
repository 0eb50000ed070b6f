"""The global batch of each step, and what resolving and checking make of lengths in samples."""

import itertools
import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator
from support.command_lines import LLAMA, LLAMA_PIPELINE, resolved

from perf_recipes.checks import check
from perf_recipes.config import save_config
from perf_recipes.config.batches import BatchSchedule

PROXY = f"{LLAMA} --proxy local -gb 16 -mb 4"
LENGTHS = ("train.train_iters", "scheduler.lr_warmup_samples", "scheduler.lr_decay_samples")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(*(st.integers(1, most) for most in (9, 9, 6)), st.integers(6, 400), st.integers(0, 9), st.integers(0, 200))
def test_a_ramp_is_megatrons_schedule_with_even_thresholds(first, increment, increments, ramp, steps, samples):
    """Megatron-Core's calculator takes a ramp only as the sample counts at which the batch grows."""
    rises = [f"{math.ceil(Fraction(n * ramp, increments))}:{first + n * increment}" for n in range(increments + 1)]
    theirs = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, " ".join(rises))
    ours = BatchSchedule(first, increment, first + increments * increment, ramp).resumed(steps, samples)
    for step in itertools.count(steps):
        theirs.update(samples, consistency_check=True)
        size = theirs.get_current_global_batch_size()
        assert (ours.samples_after(step), ours.size_after(samples)) == (samples, size)
        assert ours.steps_within(samples) == ours.steps_within(samples + size - 1) == step
        if (samples := samples + size) > ramp + 3 * size:
            break


@pytest.mark.parametrize(
    ("words", "lengths"),
    [
        ("train.train_samples=1610", (100, 160, 1610)),
        ("train.train_samples=1610 --warmup_iters 2", (100, 32, 1610)),
        ("train.train_samples=1610 scheduler.lr_decay_iters=50", (100, 160, 800)),
        ("train.train_samples=1600 scheduler.lr_decay_samples=100", (100, 10, 100)),
        ("train.train_samples=1600 -ms 100", (100, 160, 1600)),
        ("train.train_samples=1600 train.rampup_batch_size=[8,8,160]", (110, 80, 1600)),
        ("-ms 100 scheduler.lr_warmup_samples=7", (100, 7, 1600)),
        ("-ms 100 train.rampup_batch_size=[8,8,160]", (100, None, None)),
    ],
)
def test_lengths_follow_each_other(words, lengths):
    resolution = resolved(f"{PROXY} {words}")
    assert tuple(map(resolution.config.get, LENGTHS)) == lengths
    assert check(resolution).ok


@pytest.mark.parametrize(
    ("words", "lengths"),
    [("", (100, 160, 1600)), ("-ms 20", (20, 160, 320)), ("train.train_samples=3200 -gb 32", (100, 160, 3200))],
)
def test_a_saved_length_in_samples_gives_way_to_a_new_one(tmp_path, words, lengths):
    save_config(resolved(f"{PROXY} train.train_samples=1600").config, tmp_path / "a.yaml")
    resolution = resolved(f"{tmp_path / 'a.yaml'} {words}")
    assert tuple(map(resolution.config.get, LENGTHS)) == lengths
    assert check(resolution).ok


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{PROXY} train.rampup_batch_size=[4,4]", "three numbers"),
        (f"{PROXY} train.rampup_batch_size=[]", "three numbers"),
        (f"{PROXY} train.rampup_batch_size=[16,4,99]", "must start below"),
        (f"{PROXY} train.rampup_batch_size=[4,8,99]", "does not reach"),
        (f"{PROXY} train.rampup_batch_size=[4,6,99]", "a batch of 10, which is not a multiple of 4"),
        (f"{LLAMA_PIPELINE} -gb 256 train.rampup_batch_size=[32,32,9999]", "interleaved"),
        (f"{LLAMA} -gb 128 model.cuda_graph_impl=full_iteration train.rampup_batch_size=[64,64,999]", "full_iteration"),
        (f"{PROXY} train.train_samples=15", "less than the first global batch"),
        (f"{PROXY} train.train_samples=160 -ms 11", "is 10 steps"),
        (f"{PROXY} scheduler.lr_warmup_samples=20 --warmup_iters 1", "is 16 samples"),
        (f"{PROXY} scheduler.lr_warmup_samples=20 scheduler.lr_decay_samples=20", "must be less than"),
    ],
)
def test_what_cannot_run_is_refused_with_a_fix(line, words):
    (problem,) = (problem for problem in check(resolved(line)).errors if words in problem.message)
    assert problem.fix
