"""Plans: what they hold, and their file."""

import json
import random
import sys
from collections import Counter

import pytest
from support.commands import run

from perf_recipes import accept
from perf_recipes.accept import hostlists
from perf_recipes.accept.cluster import read_sinfo
from perf_recipes.checks import check
from perf_recipes.cli import main
from perf_recipes.config import GPUS
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import resolve


def planned(capsys, line):
    assert main(["accept", "plan", *line.split(), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def test_two_racks_are_planned_without_torch():
    program = "import sys; from perf_recipes.cli import main; "
    program += "sys.exit(main('accept plan slurm -g gb300 --nodes 36 --json'.split()) or 'torch' in sys.modules)"
    done = run(sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert plan["gpu_hours"] == pytest.approx(
        sum(4 * job["nodes"] * job["seconds"] for job in plan["jobs"]) / 3600, 0.01
    )
    assert 0.5 < plan["hours"] < 1.5 and all(row["limit"] is not None for row in plan["criteria"])
    crossing = {job["benchmark"] for job in plan["jobs"] if job["env"] == {"NCCL_MNNVL_ENABLE": "0"}}
    assert crossing == {"Network, pairs", "Network, cluster"}


SIZES = [(gpu, nodes, "quick") for gpu in GPUS for nodes in (1, 19)]
SIZES += [("gb300", 35, "standard"), ("h100", 130, "standard"), ("h100", 64, "exemplar"), ("gb200", 144, "exemplar")]


@pytest.mark.sweep(but=["gb300", "h100"])
@pytest.mark.parametrize(("gpu", "nodes", "suite"), SIZES)
def test_each_stage_covers_the_nodes_and_each_training_job_passes_its_checks(gpu, nodes, suite, capsys):
    plan = planned(capsys, f"slurm -g {gpu} --nodes {nodes} --suite {suite}")
    assert list(dict.fromkeys(job["stage"] for job in plan["jobs"])) == ["health", "gpu", "fabric", "training"]
    taken, kinds = Counter(), set()
    for job in plan["jobs"]:
        taken[job["stage"]] += job["nodes"]
    assert min(taken.values()) >= nodes >= max(job["nodes"] for job in plan["jobs"])
    for args, count in {(tuple(job["args"]), job["nodes"]) for job in plan["jobs"] if job["stage"] == "training"}:
        cfg = (resolution := resolve(args)).config
        assert (check(resolution).errors, cfg.target.gpu) == ([], gpu)
        assert cfg.target.num_gpus == count * GPUS[gpu].gpus_per_node
        kinds.add(bool(cfg.model.num_moe_experts))
    assert kinds == {False, True}


def test_the_exemplar_suite_has_nvidias_workloads_and_claims_no_pass(capsys):
    plan = planned(capsys, "slurm -g h100 --nodes 64 --suite exemplar")
    large = {job["benchmark"] for job in plan["jobs"] if job["benchmark"].endswith("512 GPUs")}
    models = ["gpt_oss_120b bf16", "llama3_70b bf16", "llama3_70b fp8cs", "nemotronh_56b fp8cs", "qwen3_235b_a22b bf16"]
    assert large == {f"{model}, 512 GPUs" for model in models}
    assert "no result here is an Exemplar pass" in plan["notes"][0]


@pytest.mark.parametrize(("suite", "model"), [("exemplar-26.08", "kimi_k2"), ("exemplar-26.10", "deepseek_v4_flash")])
def test_each_exemplar_release_has_its_own_model(suite, model, capsys):
    plan = planned(capsys, f"slurm -g gb300 --nodes 144 --suite {suite}")
    large = {job["benchmark"].split()[0] for job in plan["jobs"] if job["benchmark"].endswith("512 GPUs")}
    assert large & {"kimi_k2", "deepseek_v4_flash"} == {model}


def test_cpu_nodes_need_no_gpu_tool_and_are_labelled(capsys):
    plan = planned(capsys, "local")
    assert (plan["gpu_hours"], "says nothing about GPUs" in plan["notes"][0]) == (0, True)
    assert not [row for row in plan["criteria"] if "GPU" in row["name"]]


def test_the_site_file_describes_the_cluster(tmp_path, capsys):
    (tmp_path / "site.yaml").write_text("gpu: GB200\ncluster_nodes: 20\nrack_nodes: 9\n")
    assert planned(capsys, f"kubernetes --site {tmp_path}/site.yaml")["domains"] == [9, 9, 2]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("slurm -g gb300 --nodes 0", "from 1 to 10,000"),
        ("slurm -g gb300 --nodes 999999999", "from 1 to 10,000"),
        ("slurm -g tpu --nodes 4", "Unknown GPU"),
        ("slurm -g gb300 --nodes 36 --suite exemplar", "128 nodes"),
        ("slurm -g h200 --nodes 64 --suite exemplar", "no workloads for h200"),
        ("kubernetes -g cpu --nodes 4", "the jobs request GPUs"),
        ("slurm -g h100 --nodes 4 --soak soon", "not a valid duration"),
        ("slurm -g h100 --nodes 4 --image nvcr.io/nvidia/nemo:24.07", "too old"),
        ("kubernetes -g h100 --nodes 4 --no-container", "does not apply to kubernetes"),
        ("slurm absent.yaml", "Cannot read"),
    ],
)
def test_bad_flags_are_refused(line, said, capsys):
    assert main(["accept", "plan", *line.split()]) == 2
    assert said in capsys.readouterr().err


@pytest.fixture
def saved(tmp_path, capsys):
    planned(capsys, f"slurm -g gb300 --nodes 36 --save {tmp_path}/plan.yaml")
    return tmp_path / "plan.yaml"


def test_an_edited_plan_changes_the_jobs_and_the_limits(saved, capsys):
    before = planned(capsys, f"slurm {saved}")
    assert before == planned(capsys, "slurm -g gb300 --nodes 36")
    text = saved.read_text().replace("published: 0.95", "published: 0.9").replace("repeats: 1", "repeats: 2")
    text = text.replace("floors: {}", "floors: {GPU matmul rate: 1700}").replace("- domain", "- 64", 1)
    saved.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    after = planned(capsys, f"slurm {saved}")
    limits = {row["name"]: row["limit"] for row in after["criteria"]}
    assert (limits["GPU matmul rate"], limits["qwen3_30b_a3b fp8mx, 8 GPUs"]) == (1700, round(0.9 * 44544, 1))
    assert [job["nodes"] for job in after["jobs"] if job["benchmark"].endswith("64 GPUs")] == [16, 16]
    assert main(["accept", "plan", "local", "--save", str(saved)]) == 2


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("version: 1", "version: 2", "Upgrade"),
        ("repeats: 1", "repeat: 1", "Did you mean repeats?"),
        ("repeats: 1", "repeats: 0", "from 1 to 20"),
        ("published: 0.95", "published: 95", "a fraction"),
        ("published: 0.95", "published: .nan", "a fraction"),
        ("floors: {}", "floors: {GPU matmul: 3}", "Did you mean 'GPU matmul rate'?"),
        ("load: 1m", "load: 60", "needs a unit"),
        ("waive: []", "waive: [xid]", "no check xid"),
        ("- domain", "- rack", "each scale"),
        ("- domain", "- 6", "do not fill whole nodes"),
        ("- domain", "- 1024", "the cluster does not have"),
        ("8gpu_gb300_fp8cs", "8gpu_h100_fp8cs", "does not run on whole nodes of 4 x gb300"),
        ("-ms 25", "-ms 25 -tp 3", "llama3_8b"),
        ("names: ''", "names: n[1-3]", "3 nodes are listed"),
        ("gpu: gb300", "gpu: [gb300]", "cluster.gpu"),
        ("limits:\n", "limits: 3\nother:\n", "unknown key other"),
    ],
)
def test_a_bad_edit_is_refused(old, new, said, saved, capsys):
    assert old in saved.read_text()
    saved.write_text(saved.read_text().replace(old, new, 1))
    assert main(["accept", "plan", "slurm", str(saved)]) == 2
    assert said in capsys.readouterr().err


def test_names_survive_slurms_short_form_and_the_plans_file(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        names = [f"{rng.choice(['n', 'r1-n', ''])}{rng.randrange(120):0{rng.choice([1, 3])}}" for _ in range(30)]
        names = sorted({*names, "login", "a.b-9x"})
        assert hostlists.expand(hostlists.compress(names)) == names
    assert hostlists.expand("r[1-2]n[08-10],x") == ["r1n08", "r1n09", "r1n10", "r2n08", "r2n09", "r2n10", "x"]
    with pytest.raises(ConfigError, match="over 10,000"):
        hostlists.expand("a[1-9999][1-9999][1-9999]")
    plan = accept.make_plan(accept.Cluster("gb200", len(names), 18, names, {"010": names[:18], "no": names[18:]}))
    accept.save_plan(plan, tmp_path / "plan.yaml")
    assert accept.load_plan(tmp_path / "plan.yaml") == plan


def test_sinfo_gives_each_node_once_with_its_gpu_and_whether_it_serves():
    listing = """a|batch*|idle|gpu:nvidia_h100_80gb_hbm3:8(S:0-1)|(null)
a|debug|idle|gpu:nvidia_h100_80gb_hbm3:8(S:0-1)|(null)
b|batch*|allocated*|gpu:8|ib,h100
c|batch*|draining|gpu:8|(null)
d|batch*|drained|gpu:8|(null)
e|cpu|idle~|(null)|(null)
"""
    found = [(node.name, node.gpu, node.gpus, bool(node.faults)) for node in read_sinfo(listing, None, {})]
    assert found == [("a", "h100", 8, False), ("b", "h100", 8, True), ("c", None, 8, False), ("d", None, 8, True)]
    assert [(node.name, node.faults) for node in read_sinfo(listing, "cpu", {})] == [("e", [])]
