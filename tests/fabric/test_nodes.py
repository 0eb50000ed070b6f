import pytest
from support.commands import ROOT
from support.listings import CLASSES, cluster, node, racks
from support.nccl_logs import fabric_json

from perf_recipes.cli import main

DEEPSEEK = "deepseek_v3_pretrain_256gpu_gb200_bf16"  # 64 nodes, and expert groups of 64 GPUs


@pytest.fixture
def listing(tmp_path):
    def write(nodes, classes=CLASSES):
        (tmp_path / "cluster").write_text(cluster(nodes, classes))
        return tmp_path / "cluster"

    return write


def test_a_sound_rack(listing, capsys):
    status, report = fabric_json(capsys, "nodes", listing(racks(18)))
    assert (status, report["reasons"], report["notes"], len(report["cliques"]["uuid.0"])) == (0, [], [], 18)
    assert main(["fabric", "nodes", str(listing(racks(18)))]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["uuid.0", "18", "18", "72", "gb200"]


def test_each_fault_is_named(listing, capsys):
    faulty = [
        node("a", "uuid.0", gpus=3),
        node("b", None),
        node("c", "uuid.0", ready="Unknown"),
        node("d", "uuid.0", unschedulable=True),
        node("e", None, None, None),
    ]
    status, report = fabric_json(capsys, "nodes", listing(racks(13) + faulty, CLASSES[:1]))
    starts = ["a has 3 of 4", "b has no nvidia.com/gpu.clique", "c is not Ready", "d is cordoned", "e has no GPU"]
    starts += ["e has no nvidia.com/gpu.clique", f"There is no DeviceClass {CLASSES[1]}"]
    assert status == 1
    assert [reason[: len(start)] for reason, start in zip(report["reasons"], starts, strict=True)] == starts


@pytest.mark.parametrize(
    ("sizes", "words", "fits"),
    [
        ((18, 18, 16, 16), [], True),
        ((18, 18, 18, 15), [], False),
        ((18, 18, 18, 15), ["-ep", "32"], False),
        ((18, 18, 18, 15, 8), ["-ep", "32"], True),
    ],
)
def test_expert_groups_need_whole_blocks_of_a_clique(listing, capsys, sizes, words, fits):
    status, report = fabric_json(capsys, "nodes", listing(racks(*sizes)), DEEPSEEK, *words, "--force")
    assert (status, report["placeable"]) == (int(not fits), fits)


def test_nodes_of_eight_need_no_clique_and_do_not_fit_a_rack_recipe(listing, capsys):
    path = listing([node(f"h{index}", None, 8, "NVIDIA-H100-80GB-HBM3") for index in range(2)], [])
    assert fabric_json(capsys, "nodes", path, "-mr", "llama3_8b", "-g", "h100", "-ng", "16")[0] == 0
    assert "Choose a recipe for h100" in fabric_json(capsys, "nodes", path, DEEPSEEK)[1]["reasons"][0]


def test_other_input_is_refused(capsys):
    assert main(["fabric", "nodes", str(ROOT / "README.md")]) == 2
    assert "kubectl get nodes" in capsys.readouterr().err


@pytest.mark.parametrize(("sizes", "status"), [((17, 1), 1), ((18, 10, 8), 1), ((18, 18), 0), ((16, 16), 0)])
def test_a_split_rack_fails(listing, capsys, sizes, status):
    found, report = fabric_json(capsys, "nodes", listing(racks(*sizes)))
    assert (found, "is split" in str(report["reasons"])) == (status, bool(status))
