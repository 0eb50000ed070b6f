import json
import re

import pytest
from support.command_lines import DEEPSEEK, LLAMA
from support.commands import ROOT
from support.launches import command, written

from perf_recipes.catalog import list_recipes
from perf_recipes.cli import main
from perf_recipes.launch.images import IMAGES, NEMO, choose_image, images_named
from perf_recipes.launch.staging import REQUIREMENTS
from perf_recipes.resolve import needs, resolve
from perf_recipes.runtime.machine import release
from perf_recipes.runtime.preflight import MEGATRON

NCCL_EP, RUBIN = "deepseek_v3_pretrain_256gpu_gb300_fp8mx", "llama3_8b_pretrain_8gpu_vrnvl72_bf16"


def test_every_recipes_default_meets_its_needs_or_is_said_not_to():
    doubted = []
    for recipe in list_recipes():
        cfg = resolve([recipe.name], environ={}).config
        name, problems = choose_image(cfg, None)
        (image,) = images_named(name)
        has = {needs.ENGINE: image.engine, needs.CUDNN_FRONTEND: image.frontend, needs.NCCL: image.nccl}
        has[needs.EMERGING_OPTIMIZERS] = REQUIREMENTS[needs.EMERGING_OPTIMIZERS].strip("=.*")  # which is staged
        wanted = [pair for need in needs.needs(cfg) for pair in need.libraries.items()]
        is_met = all(release(has.get(library) or "") >= release(least) for library, least in wanted)
        assert name == f"{NEMO}:{image.tag}"
        assert recipe.gpu != "vrnvl72" or release(image.cuda) >= (13, 4)
        assert [problem.message[:17] for problem in problems] == ["No released image"] * (not is_met), recipe.name
        doubted += problems
    assert 0 < len(doubted) < 10


@pytest.mark.parametrize(
    ("recipe", "image", "status", "words"),
    [
        (NCCL_EP, f"{NEMO}:26.08.00", 2, "2.18 or newer (found 2.17.1)"),
        (NCCL_EP, "mirror.example/ngc/nvidia/nemo:26.06.01", 2, "found 2.16"),
        (NCCL_EP, "/images/nvidia+nemo+26.04.01.sqsh", 2, "found 2.14"),
        (NCCL_EP, f"{NEMO}:26.08", 0, "may name more than one image"),
        (NCCL_EP, f"{NEMO}:26.08.01", 0, "NCCL 2.30.4 or newer, and the image is not known"),
        (NCCL_EP, f"{NEMO}:27.02.00", 0, "not checked"),
        (NCCL_EP, f"{NEMO}:26.10", 0, None),
        (RUBIN, f"{NEMO}:26.08.01", 2, "Rubin needs CUDA 13.4"),
        (LLAMA, f"{NEMO}:25.09", 2, "too old"),
    ],
)
def test_check_and_launch_say_the_same_of_an_image(capsys, recipe, image, status, words):
    assert main(["check", recipe, "--image", image, "--json"]) == status
    found = json.loads(capsys.readouterr().out)
    launched, _, said = command(f"slurm {recipe} --image {image}")
    assert launched == status
    for text in (str(found["errors"] + found["warnings"]), said):
        assert words in text if words else "NeMo" not in text


def test_rehearse_says_what_the_image_lacks_before_it_starts(capsys):
    assert main(["rehearse", RUBIN, "--image", f"{NEMO}:26.08.01", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["transformer_engine"], "CUDA 13.4" in found["errors"][0]["message"]) == ("2.18.0", True)
    assert main(["rehearse", LLAMA, "--image", f"{NEMO}:26.08.01", "--te", "2.16"]) == 2


def test_a_feature_that_no_image_has_is_refused_unless_forced():
    line = f"slurm {DEEPSEEK} model.moe_flex_dispatcher_backend=deepepv2 -ep 4 -ng 4096"
    assert "No released image is known" in command(line)[2]
    assert "DeepEP 2 (ElasticBuffer) (not installed)" in command(f"{line} -i {NEMO}:26.08.01")[2]
    assert "26.08.01" in written(f"{line} -i {NEMO}:26.08.01 --force")


def test_a_model_named_with_an_older_image_leaves_out_what_it_cannot_run_unless_that_is_typed(recorder):
    line = f"-mr deepseek_v3 -g gb300 -c fp8_mx -ng 256 -i {NEMO}:26.04"
    assert "differs from the tuned recipe" in command(f"slurm {line}")[2]
    recorder.launch("slurm", line)
    cfg = resolve(recorder.words[:-1], environ=recorder.variables).config
    assert max(release(need.libraries.get(needs.ENGINE, "")) for need in needs.needs(cfg)) <= (2, 14)
    assert command(f"slurm {line} model.moe_flex_dispatcher_backend=ncclep")[0] == 2


def test_there_is_one_megatron_core_and_one_default_image():
    for name in ("pyproject.toml", "constraints.txt", "Dockerfile"):
        assert set(re.findall(r"megatron-core==([\d.]+)", (ROOT / name).read_text())) == {MEGATRON}, name
    assert set(re.findall(r"nemo:([\d.]+)", (ROOT / "Dockerfile").read_text())) == {IMAGES[-1].tag}
