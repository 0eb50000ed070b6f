"""A large model's elementwise kernels are compiled on a CPU too. These make a tiny one count as large."""

import pytest
from support import same_weights, tiny
from torch._dynamo.utils import counters

from perf_recipes.runtime.backends.portable import fusion
from perf_recipes.runtime.ranks import Ranks


def figures_and_graphs(cfg):
    before = counters["stats"]["unique_graphs"]
    return same_weights.figures(same_weights.train(Ranks(), cfg)), counters["stats"]["unique_graphs"] - before


@pytest.mark.sweep
@pytest.mark.skipif(not fusion._can_compile_for_cpu(), reason="needs a C++ compiler and Python's headers")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_compiled_training_is_eager_training(family, monkeypatch):
    eager, graphs = figures_and_graphs(tiny.FAMILIES[family]())
    assert not graphs
    monkeypatch.setattr(fusion, "_WORTH_COMPILING", 1)
    compiled, graphs = figures_and_graphs(tiny.FAMILIES[family]())
    assert graphs and compiled == [pytest.approx(step, rel=1e-4) for step in eager]


def test_without_a_compiler_a_large_model_trains_eagerly(monkeypatch):
    monkeypatch.setattr(fusion, "_WORTH_COMPILING", 1)
    monkeypatch.setenv("CXX", "no-such-compiler")
    steps, graphs = figures_and_graphs(tiny.llama())
    assert steps and not graphs
