import pytest
from support.command_lines import resolved
from support.training_logs import healthy

from perf_recipes.plan import plan
from perf_recipes.report import Job, report
from perf_recipes.report.text import to_text

OURS = "peak memory after step {}: {:.3f} GiB allocated, {:.3f} GiB reserved, on rank {} (node1)"
MEGATRON = "[Rank {3}] (after {0} iterations) memory (MB) | allocated: 9.5 | max allocated: {1} | reserved: 9.5 | max reserved: {2}"  # noqa: E501
BRIDGE = "[Rank {3}] (after {0} iterations) memory (GB) | mem-allocated-gigabytes: 9.5 | mem-max-allocated-gigabytes: {1} | mem-max-reserved-gigabytes: {2}"  # noqa: E501


@pytest.mark.parametrize(("line", "per_gib"), [(OURS, 1), (MEGATRON, 1024), (BRIDGE, 2**30 / 1e9)])
def test_the_fullest_ranks_memory_stands_beside_the_plans(line, per_gib, tmp_path):
    log, cfg = healthy().write(tmp_path), resolved("llama3_8b_pretrain_8gpu_gb300_bf16").config
    ranks = [(1, 100, 130, 0), (2, 120, 125, 4), (2, 90, 95, 0)]
    added = [line.format(step, held * per_gib, reserved * per_gib, rank) for step, held, reserved, rank in ranks]
    log.write_text(log.read_text() + "\n".join(added))
    found = report(log).to_json()["runs"][0]["peak_memory"]
    assert found == pytest.approx({"allocated_gib": 120, "reserved_gib": 130, "rank": 4, "resident": False})

    (tmp_path / "short.log").write_text("using world size: 8\n" + "\n".join(added))
    text = " ".join(to_text(report(tmp_path / "short.log", job=Job(cfg))).split())
    assert f"the measured allocation differs by {120 / plan(cfg).memory.peak_allocated_gib - 1:+.1%}" in text


def test_a_log_without_memory_gives_null(tmp_path):
    assert report(healthy().write(tmp_path)).to_json()["runs"][0]["peak_memory"] is None
