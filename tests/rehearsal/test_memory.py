"""The memory model and a rehearsal's live tensors are two derivations of one figure. `sweep.py` has the full sizes."""

import pytest
from support.rehearsals import memory_error, rehearsed, shortened

from perf_recipes.rehearsal.ledger import Ledger, Pool


@pytest.mark.parametrize(
    "line",
    [
        "llama3_8b_pretrain_8gpu_gb300_fp8mx --num_layers 3 -mb 8 -ng 1 model.cuda_graph_impl=none",
        "deepseek_v3_pretrain_256gpu_gb300_fp8cs --num_layers 2 model.moe_layer_freq=[0,1] -pp 1 -mb 4",
    ],
)
def test_they_agree_within_3_percent(line):
    resolution = shortened(line)
    assert abs(memory_error(resolution.config, rehearsed(resolution))) < 0.03


@pytest.mark.parametrize("pool", [None, Pool(graphs=1)])
def test_only_what_outlasts_a_compiled_function_counts(pool):
    ledger = Ledger()
    with ledger.in_one_kernel():
        ledger.allocate(100, pool)
        with ledger.in_one_kernel():
            ledger.allocate(10, pool)
        ledger.allocate(-100, pool)
    assert (ledger.live, ledger.peak) == (10, 10)
