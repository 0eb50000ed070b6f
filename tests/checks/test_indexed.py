"""What `check` can tell about indexed files, which Megatron-Core wrote."""

from pathlib import Path

import numpy as np
import pytest
from support import indexed
from support.command_lines import LLAMA, resolved

from perf_recipes.checks import check

SMALL = f"{LLAMA} --proxy local -sl 16 -gb 8 -ms 2"


@pytest.fixture
def prefix(tmp_path):
    """A hundred documents of ten tokens."""
    return indexed.write(tmp_path / "a", np.arange(1000).reshape(100, 10))


def found(words):
    findings = check(resolved(f"{SMALL} {words}"), running=True)
    return [(problem.rule, problem.message) for problem in findings.errors + findings.warnings]


@pytest.mark.parametrize(
    ("words", "rule", "message"),
    [
        ("--vocab_size 999", "data-vocabulary", "contains token id 999, which is outside model.vocab_size=999"),
        ("-sl 990", "data-size", "has 990 tokens for training"),
        ("train.eval_interval=1", "data-size", "has 10 tokens for validation"),
        ("train.eval_interval=1 dataset.split=100", "evaluation", "leaves none"),
        ("-ms 15", "data-repeats", "2.0 times over"),
        ("dataset.weights=[1,2]", "data-source", "a weight above 0 for each of the 1 paths"),
        ("dataset.split=0,1", "data-source", "the first above 0"),
        ("dataset.split=99/1", "data-source", "up to three shares"),
    ],
)
def test_one_problem(prefix, words, rule, message):
    ((got, text),) = found(f"--data indexed --dataset_paths {prefix} {words}")
    assert got == rule
    assert message in text


def test_what_just_fits_passes(prefix):
    words = "--vocab_size 1000 train.eval_interval=1 dataset.split=98,2 -ms 7"
    assert found(f"--data indexed --dataset_paths {prefix} {words}") == []


def test_weights_choose_indexed_data_and_count_in_the_passes(prefix, tmp_path):
    other = indexed.write(tmp_path / "b", np.arange(100).reshape(10, 10))
    assert found(f"--dataset_paths 9 {prefix} 1 {other}") == []
    message = f"The run reads the data at {other} 2.0 times over. Add data, unless that is intended."
    assert found(f"--dataset_paths .25 {prefix} 7.5e-1 {other}") == [("data-repeats", message)]
    assert "add --data indexed" in found(f"--dataset_paths {prefix}")[0][1]


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (".bin", lambda raw: raw[:-2], "a .bin file of 1,998 bytes, where its .idx file describes 2,000"),
        (".idx", lambda raw: raw[:-1], "a truncated .idx file"),
        (".idx", lambda raw: b"", "not Megatron's index"),
        (".idx", lambda raw: raw[:9] + b"\2" + raw[10:], "format version 2"),
        (".idx", lambda raw: raw[:17] + b"\7" + raw[18:], "integer token IDs"),
    ],
)
def test_damage_warns_here_and_stops_a_run(prefix, ending, damage, message):
    path, resolution = Path(prefix + ending), resolved(f"{SMALL} --data indexed --dataset_paths {prefix}")
    path.write_bytes(damage(path.read_bytes()))
    assert message in check(resolution).warnings[0].message
    assert message in check(resolution, running=True).errors[0].message
