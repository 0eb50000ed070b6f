import pytest
from megatron.core.parallel_state import RankGenerator
from support.bench_ranks import run_bench
from support.runs import on_ranks

from perf_recipes.cli import main
from perf_recipes.deepseek.gb200.deepseek_v3 import deepseek_v3_pretrain_256gpu_gb200_bf16_config as deepseek
from perf_recipes.fabric import check_logs
from perf_recipes.fabric.traffic import recipe_traffic
from perf_recipes.model.parallel import rank_groups

SMALL = ["--min-bytes", "4K", "--max-bytes", "1M", "--factor", "256"]


def benched(tmp_path, world_size, words, fault=None):
    results = on_ranks(world_size, run_bench, words, fault)
    assert not any(output for _, output in results[1:])
    (tmp_path / "log").write_text(results[0][1])
    return {status for status, _ in results}, check_logs([tmp_path / "log"], min_busbw=0.001)


def test_every_collective_is_right_and_a_spoilt_one_is_caught(tmp_path):
    statuses, report = benched(tmp_path, 3, SMALL, fault=True)
    runs = {one.run.collective: one.run for one in report.runs}
    factors = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "reduce_scatter": 2 / 3, "alltoall": 2 / 3}
    assert list(runs) == [*factors, "sendrecv", "broadcast"]
    for name, run in runs.items():
        assert (run.status, run.ranks, run.out_of_bounds) == ("complete", 3, 4 * (name == "alltoall"))
        half = run.largest.halves[0]
        assert half.busbw == pytest.approx(run.largest.size / half.time_us / 1e3 * factors.get(name, 1), abs=0.02)
    assert (statuses, report.result) == ({1}, "FAILED")
    assert not any("garbled" in reason for reason in report.reasons)


def test_a_recipe_runs_on_its_own_groups(tmp_path):
    words = ["deepseek_v3_pretrain_256gpu_gb200_bf16", "--proxy", "local", "-pp", "2", "-ep", "2", "--max-bytes", "1M"]
    statuses, report = benched(tmp_path, 4, words)
    groups = {one.run.label: [device.group for device in one.run.devices] for one in report.runs}
    assert (groups["PP activations"], groups["EP tokens"]) == ([0, 1, 0, 1], [0, 0, 1, 1])
    assert statuses == {0}
    assert {(one.run.status, one.run.ranks, one.run.out_of_bounds) for one in report.runs} == {("complete", 2, 0)}


@pytest.mark.parametrize(
    ("tp", "cp", "pp", "ep", "etp", "gtp"), [(2, 2, 4, 8, 1, 1), (4, 1, 2, 4, 2, 2), (1, 4, 1, 64, 1, 4)]
)
def test_groups_are_those_of_megatron_core(tp, cp, pp, ep, etp, gtp):
    cfg = deepseek()
    cfg.model.update(tensor_model_parallel_size=tp, context_parallel_size=cp, pipeline_model_parallel_size=pp)
    cfg.model.update(expert_model_parallel_size=ep, expert_tensor_parallel_size=etp)
    cfg.model.update(tensor_parallel_num_weight_shards=tp * gtp)
    dense = RankGenerator(tp, 1, 256 // (tp * cp * pp * gtp), pp, cp, "tp-cp-gtp_remat-ep-dp-pp", gtp_remat=gtp)
    experts = RankGenerator(etp, ep, 256 // (etp * ep * pp), pp, 1, "tp-cp-ep-dp-pp")
    axes = {"tp": "tp", "cp": "cp", "gtp": "gtp_remat", "dp": "dp-cp", "pp": "pp"}
    expected = {name: dense.get_ranks(axis) for name, axis in axes.items()}
    expected |= {name: experts.get_ranks(axis) for name, axis in {"etp": "tp", "ep": "ep", "edp": "dp"}.items()}
    assert {name: rank_groups(cfg)[name] for name in expected} == expected


def test_message_sizes_of_deepseek():
    sizes = {one.label: one.sizes for one in recipe_traffic(deepseek())}
    assert sizes["PP activations"] == [4096 * 7168 * 2]
    assert sizes["EP tokens"] == [4096 * 8 * 7168 * 2]


def test_the_world_must_fit(monkeypatch, capsys):
    assert main(["fabric", "bench"]) == 2
    assert "torchrun" in capsys.readouterr().err
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["fabric", "bench", "deepseek_v3_pretrain_256gpu_gb200_bf16"]) == 2
    assert "2 ranks were started" in capsys.readouterr().err
