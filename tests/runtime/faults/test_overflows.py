"""Megatron-Core's own runner, in a rehearsal, is told that one step went over its token budget."""

from support import overflowing
from support.rehearsals import shortened
from support.training_logs import healthy

from perf_recipes.rehearsal.processes import run_in_rehearsal
from perf_recipes.report import report


def test_an_overflow_is_a_warning_in_the_log_and_a_finding_of_the_report(tmp_path):
    cfg = shortened("deepseek_v3_pretrain_4gpu_vrnvl72_fp8mx_proxy --num_layers 2").config
    cfg.train.train_iters = 1
    lines = run_in_rehearsal(cfg, 0, overflowing.warnings_of_run, tmp_path)
    assert len(lines) == 2
    assert "(over budget) on 3 rank(s)" in lines[0] and "moe_expert_rank_capacity_factor" in lines[0]
    assert "rerunning forward-backward" in lines[1]

    log = healthy().write(tmp_path)
    log.write_text(log.read_text() + lines[0])
    assert [finding.kind for finding in report(log).runs[0].findings] == ["overflow"]
