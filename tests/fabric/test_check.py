import csv
import json
import re

import pytest
from support.nccl_logs import GIB, SHARED, fabric_json, nccl_log, needs_shared

from perf_recipes.cli import main
from perf_recipes.config import GPUS
from perf_recipes.fabric import check_logs
from perf_recipes.fabric.reading import read_runs

LOGS = SHARED / "contracts" / "logs"
HEALTHY = nccl_log({1: 470, 4: 480, 16: 482})


@pytest.fixture
def log(tmp_path):
    def write(text):
        (tmp_path / "log").write_text(text)
        return tmp_path / "log"

    return write


@needs_shared
def test_real_logs_give_their_expected_values():
    expected = json.loads((LOGS / "expected.json").read_text())["nccl"]
    assert set(expected) == {path.name for path in (LOGS / "nccl").iterdir()}
    for name, entry in expected.items():
        for run, wanted in zip(read_runs(LOGS / "nccl" / name), entry["runs"], strict=True):
            found = {
                "collective": run.collective,
                "collective_named_in_log": run.named == "log",
                "version": run.version,
                "rank_lines": len(run.devices),
                "highest_rank": max((device.rank for device in run.devices), default=None),
                "rows": len(run.rows),
                "status": run.status,
                "error": run.error,
                "failed_host": run.failed_host,
                "out_of_bounds": run.out_of_bounds,
                "avg_busbw_footer": run.avg_busbw,
            }
            if row := run.largest:
                found["largest_size_bytes"], found["largest_in_place_busbw"] = row.size, row.halves[1].busbw
                found["largest_out_of_place"] = dict(zip(("time_us", "algbw", "busbw"), row.halves[0], strict=False))
                found["peak_out_of_place_busbw"] = max(row.halves[0].busbw for row in run.rows)
            assert found == {key: value for key, value in wanted.items() if key != "footer_equals_mean_of_rows"}, name


@needs_shared
def test_the_rack_guide_passes_and_the_collapsed_run_fails(capsys):
    for path in (LOGS / "nccl" / "gb200-nvl72-mpirun-tags.log", *SHARED.glob("seeds/003*")):
        status, report = fabric_json(capsys, "check", path)
        assert (status, report["result"], report["reasons"]) == (0, "PASSED", [])
        (run,) = report["runs"]
        assert (run["collective"], run["avg_busbw"], run["largest_busbw"]) == ("all_reduce", 855.949, 906.94)
    status, report = fabric_json(capsys, "check", LOGS / "nccl" / "fail-then-degraded-v2.17.6.log")
    assert (status, [run["result"] for run in report["runs"]]) == (1, ["FAILED", "FAILED"])
    assert "collapsed" in report["reasons"][1]


@needs_shared
def test_collectives_are_inferred_as_the_log_would_name_them(log):
    text = (LOGS / "nccl" / "h100-1node-five-collectives-v2.17.8.log").read_text()
    runs = read_runs(log(re.sub(r"#.*(Collective|Rank).*", "", text)))
    assert [run.collective for run in runs] == re.findall(r"starting: (\w+)_perf", text)
    assert [run.ranks for run in runs] == [8, 8, 8, 8, None]


@pytest.mark.parametrize(
    ("text", "options", "result", "reason"),
    [
        (HEALTHY, {}, "PASSED", None),
        (nccl_log({1: 450, 16: 455}), {}, "FAILED", "under 460, the published limit"),
        (nccl_log({1: 390}), {}, "FAILED", "85% of the published 470"),
        (nccl_log({16: 360}, collective="sendrecv"), {}, "PASSED", None),
        (nccl_log({16: 90}, hosts=("a1", "a2"), each=4), {}, "INCOMPLETE", "45% of the network ceiling of 200"),
        (nccl_log({16: 180}, hosts=("a1", "a2"), each=4), {}, "PASSED", None),
        (nccl_log({16: 9}, hosts=("a1", "a2"), each=4), {}, "FAILED", "far under the network ceiling"),
        (nccl_log({16: 700}, gpu="NVIDIA B200"), {}, "PASSED", None),
        (nccl_log({16: 70}, gpu="NVIDIA B200"), {}, "FAILED", "far under the NVLink ceiling of 900"),
        (nccl_log({16: 4800}), {}, "INCOMPLETE", "exceeds what the links can carry"),
        (nccl_log({1: 470, 2: 40, 16: 482}), {}, "FAILED", "collapsed"),
        (HEALTHY + "NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.\n", {}, "FAILED", "hardware"),
        (HEALTHY.replace("H100 80GB HBM3", "H200", 1), {}, "FAILED", "the GPU models differ"),
        (HEALTHY.replace("0000:11", "0000:10"), {}, "FAILED", "several ranks share"),
        (nccl_log({16: 482}, each=7), {}, "INCOMPLETE", "only 7 of 8 GPUs"),
        (HEALTHY, {"gpu": "gb200"}, "INCOMPLETE", "not on gb200"),
        (HEALTHY, {"collective": "alltoall"}, "INCOMPLETE", "the input shows all_reduce"),
        (nccl_log({16: 40}, gpu="NVIDIA H100 PCIe"), {}, "INCOMPLETE", "no reference"),
        (nccl_log({0.01: 100}), {}, "INCOMPLETE", "no reference"),
        (nccl_log({16: 700}, gpu="NVIDIA B200"), {"min_busbw": 650}, "PASSED", None),
        (HEALTHY, {"min_busbw": {"all_reduce": 490, None: 1}}, "FAILED", "your limit"),
        (HEALTHY, {"min_busbw": {"alltoall": 1}}, "INCOMPLETE", "no such run"),
        (nccl_log({1: 9, 16: 1}), {"min_busbw": 0.5}, "FAILED", "collapsed"),
        (nccl_log({16: 482}, wrong=3), {}, "FAILED", "wrong values"),
        (HEALTHY.replace("477.333 ", "477.333 FAILED"), {}, "FAILED", "NCCL_TESTS_MIN_BW"),
        (re.sub(r" 17179869184 .*float.*\n", "", HEALTHY), {}, "INCOMPLETE", "rows are missing"),
        (HEALTHY + "a1: Test CUDA failure x.cu:5 'out of memory'\n", {}, "FAILED", "on a1: out of memory"),
        (HEALTHY + "srun: error: a1: task 3: Killed\n", {}, "FAILED", "Killed"),
        (HEALTHY[: HEALTHY.index("# Out")] + HEALTHY, {}, "INCOMPLETE", "is truncated"),
    ],
    ids=lambda value: "log" if "\n" in str(value) else None,
)
def test_verdicts(log, text, options, result, reason):
    report = check_logs([log(text)], **options)
    assert report.result == result
    assert reason in report.reasons[0] if reason else not report.reasons


def test_no_log_that_is_cut_before_its_average_passes(log):
    for end in range(HEALTHY.index("\n"), HEALTHY.index("477.3") + 4, 3):
        assert check_logs([log(HEALTHY[:end])], min_busbw=1).result == "INCOMPLETE", HEALTHY[:end]


NOISE = "a1:25:25 [0] NCCL INFO Connected all rings\n"
FORMS = {
    "stacked prefixes": re.sub(r"(?m)^", "[pod/l/c] 2025-04-01T10:00:00Z [1,0]<stdout>:", HEALTHY),
    "noise inside rows": re.sub(r"(-1|      0)(?=  )", rf"\1{NOISE}", HEALTHY),
    "tags inside rows": HEALTHY.replace("-1", "-1[1,0]<stdout>:"),
    "timestamps": re.sub(r"(?m)(float.*)$", r"\1  2025-10-01 12:00:00", HEALTHY),
    "per iteration": re.sub(r"(\.\d\d       0)", r"\1  11.10  12.20  13.30  0.40", HEALTHY).replace(
        "#wrong", "#wrong i_min i_max i_p99 i_cv%"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_run(log, form):
    assert FORMS[form] != HEALTHY
    assert read_runs(log(FORMS[form])) == read_runs(log(HEALTHY))


@pytest.mark.parametrize("word", ["bandwidth", "bandwidith"])
def test_json_output(log, capsys, word):
    half = {"time": 62340.7, "alg_bw": 275.58, "bus_bw": 482.27, "nwrong": 0.0}
    row = {"size": 16 * GIB, "count": 4 * GIB, "type": "float", "redop": "sum", "root": "    -1"}
    document = {
        "args": ["./build/all_reduce_perf", "-J", "out.json"],
        "env": ["TOKEN=hush"],
        "config": {"devices": [{"rank": rank, "hostname": "a1", "device_info": "NVIDIA H100"} for rank in range(8)]},
        "results": [row | {"out_of_place": half, "in_place": half}],
        "out_of_bounds": {"count": 0, "okay": True},
        f"average_bus_{word}": {word: 482.27, "okay": "unchecked"},
        "errors": [""],
    }
    status, report = fabric_json(capsys, "check", log(text := json.dumps(document)))
    assert (status, report["runs"][0]["limit"], report["runs"][0]["largest_busbw"]) == (0, 460, 482.27)
    assert "hush" not in json.dumps(report)
    assert check_logs([log(text[:-40])]).result == "INCOMPLETE"
    assert check_logs([log(text.replace('"count": 0', '"count": 2'))]).result == "FAILED"


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("iteration 1/ 2 | lm loss: 3\nsrun: error: a1: task 3: Killed\n", [], "no nccl-tests output"),
        ('{"items": []}', [], "not nccl-tests output"),
        ("node_a;node_b;busbw_largest\na;b;13,5\n", [], "row 1 after the header"),
        ("# nThread", ["--min-busbw", "nan"], "above 0"),
        ("# nThread", ["--min-busbw", "allreduce=4"], "not a collective"),
    ],
)
def test_bad_input(log, capsys, text, words, message):
    assert main(["fabric", "check", str(log(text)), *words]) == 2
    assert message in capsys.readouterr().err


@needs_shared
def test_no_published_measurement_is_taken_for_broken_or_impossible(log):
    with (SHARED / "contracts/acceptance/busbw.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "measured" and row["gpu"] in GPUS]
    rows = [row for row in rows if row["nodes"] and row["ranks"]]
    assert len(rows) > 50
    wrong = []
    for row in rows:
        nodes, sizes = int(row["nodes"]), {int(row["size_bytes"] or 16 * GIB) / GIB: float(row["busbw_gbps"])}
        shape = {"hosts": [f"n{index}" for index in range(nodes)], "each": int(row["ranks"]) // nodes}
        text = nccl_log(sizes, **shape, gpu=f"NVIDIA {row['gpu'].upper()}", collective=row["collective"])
        report = check_logs([log(text)])
        wrong += [(row, report.reasons)] * (
            report.result == "FAILED" or "measurement is invalid" in str(report.reasons)
        )
    assert wrong == []
