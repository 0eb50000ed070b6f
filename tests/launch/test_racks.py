"""`check`, `tune`, `launch` and `fabric nodes` on the same racks."""

import json
import random

import pytest
from support.command_lines import DEEPSEEK, LLAMA
from support.launches import by_kind, command, written
from support.listings import cluster, racks

from perf_recipes.catalog import list_recipes
from perf_recipes.checks import Racks, check
from perf_recipes.cli import main
from perf_recipes.config import GPUS
from perf_recipes.errors import ConfigError
from perf_recipes.fabric import check_nodes
from perf_recipes.plan import tune
from perf_recipes.resolve import resolve

ON_RACKS = [recipe for recipe in list_recipes() if GPUS[recipe.gpu].nvlink_domain == 72]
SMALL = f"{DEEPSEEK} -pp 1 model.hidden_size=1024"


def is_placed(folder, cfg, sizes):
    listing = cluster(racks(*sizes)).replace("GB200", "GB300")
    (folder / "nodes.json").write_text(listing)
    cfg = cfg.copy()
    cfg.target.gpu = "gb300"  # Racks of each kind have one shape.
    return check_nodes([folder / "nodes.json"], cfg).placeable


def test_check_and_fabric_nodes_agree_with_dealing_out_the_groups(tmp_path):
    rng, seen = random.Random(0), set()
    for _ in range(60):
        experts, size, nodes = rng.choice([4, 8, 16, 32, 64]), rng.choice([9, 16, 18]), rng.randrange(16, 90)
        gpus = experts * rng.randrange(1, 256 // experts + 1)
        sizes = [size] * (nodes // size) + [nodes % size] * (nodes % size > 0)
        fits = sum(count * 4 // experts for count in sizes) >= gpus // experts
        resolution = resolve(f"{SMALL} -ng {gpus} -ep {experts}".split(), environ={})
        refused = "racks" in [problem.rule for problem in check(resolution, racks=Racks(nodes, size)).errors]
        assert (not refused, is_placed(tmp_path, resolution.config, sizes)) == (fits, fits), (gpus, experts, sizes)
        seen.add(fits)
    assert seen == {True, False}


def test_the_fewest_racks_give_a_warning_and_the_sites_own_an_error(capsys, tmp_path):
    line = f"{SMALL} -ng 144 -ep 16"
    for more, status, warns in (("", 0, True), ("--cluster-nodes 36", 2, True), ("--cluster-nodes 54", 0, False)):
        assert main(["check", *line.split(), *more.split()]) == status
        launched, _, said = command(f"slurm {line} {more}")
        assert (launched, "room for 32" in said, "room for 32" in capsys.readouterr().err) == (status, warns, warns)
    (tmp_path / "site.yaml").write_text("rack_nodes: 9")
    assert main(["check", DEEPSEEK, "--site", f"{tmp_path}/site.yaml"]) == 2
    assert "--segment=9\n" in written(f"slurm {LLAMA} -ng 144 --site {tmp_path}/site.yaml")
    assert main(["tune", LLAMA, "--cluster-nodes", "1"]) == 2


def offered(name, gpus):
    try:
        return [one.plan.config for one in tune(resolve([name, "-ng", str(gpus)], environ={}))]
    except ConfigError:
        return []


def test_tune_uses_more_racks_only_if_the_site_has_them(tmp_path, capsys):
    name = "deepseek_v3_pretrain_256gpu_gb300_fp8mx"
    assert {is_placed(tmp_path, cfg, [18, 18]) for cfg in offered(name, 144)} == {True}
    assert main(["tune", name, "-ng", "144", "--cluster-nodes", "54", "--json"]) == 0
    assert any("EP 16" in one["layout"] for one in json.loads(capsys.readouterr().out))


def test_weight_shards_that_do_not_divide_full_racks_are_lowered(tmp_path):
    layouts = offered("nemotron_3_ultra_pretrain_256gpu_gb300_fp8mx", 288)
    assert {is_placed(tmp_path, cfg, [18] * 4) for cfg in layouts} == {True}


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ON_RACKS, ids=lambda recipe: recipe.name)
def test_every_layout_that_tune_offers_fits_full_racks(tmp_path, recipe):
    layouts = [(cfg, gpus // 72) for gpus in (72, 144, 288) for cfg in offered(recipe.name, gpus)]
    assert {is_placed(tmp_path, cfg, [18] * count) for cfg, count in layouts} == {True}


def test_schedulers_are_told_of_the_nvlink_domain():
    (override,) = by_kind(written(f"workloadrun {LLAMA}"))["WorkloadRun"]["spec"]["overrides"]
    assert override["orchestration"]["topology"] == {"topologyKey": "nvidia.com/gpu.clique"}
    for line, strength in ((LLAMA, "required"), (DEEPSEEK, "preferred")):
        found = by_kind(written(f"trainjob {line} --queue q --topology t"))["TrainJob"]["metadata"]["annotations"]
        placement = {f"kai.scheduler/topology-{strength}-placement": "nvidia.com/gpu.clique"}
        assert found == {"kai.scheduler/topology": "t", **placement}


@pytest.mark.parametrize(("version", "has_segments"), [("slurm-wlm 23.11.4", False), ("slurm 24.05.0", True)])
def test_segments_follow_slurms_version(recorder, monkeypatch, version, has_segments):
    recorder.program("sbatch", f"echo {version}")
    monkeypatch.setenv("PATH", f"{recorder.folder}:/usr/bin:/bin")
    _, script, said = command(f"slurm {DEEPSEEK}")
    assert ("--segment=16" in script, "may be split" in said) == (has_segments, not has_segments)
    assert command(f"slurm {DEEPSEEK} --segment 16")[0] == (0 if has_segments else 2)
