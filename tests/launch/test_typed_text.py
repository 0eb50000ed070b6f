"""Whatever is typed arrives in the job as that text."""

import os

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support.launches import LOCAL, as_the_kubelet_expands, by_kind, pod_template, written

from perf_recipes.catalog import load_recipe
from perf_recipes.config import load_config, save_config

LAUNCHERS = ("slurm", "workloadrun", "trainjob")
PIECES = [
    *" \t\n\r'\"\\`|*?~#;&<>!{}[]%,:=-$ny\x01\x7f\x85\u2028\ufeffé😀",
    *(
        "$(touch ran)",
        "$(HOME)",
        "$$",
        "${local_rank}",
        "$local_rank",
        "$HOME",
        "\r\n",
        "\n---\n",
        "1e5",
        "010",
        "null",
    ),
    *("\nEND_OF_NODE\n", "\nEND_OF_RECIPE\n", "\n#SBATCH --nodes=9\n"),
]
hostile = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8", min_codepoint=1), max_size=8).map("".join)


@pytest.mark.parametrize("launcher", LAUNCHERS)
@settings(
    max_examples=int(os.environ.get("EXAMPLES", 15)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(text=hostile)
@example(text="n")
@example(text="".join(PIECES))
def test_hostile_text_comes_back_from_a_real_shell(recorder, launcher, text):
    out, name = f"run{text}", f"--wandb_exp_name=a{text}"
    recorder.launch(launcher, LOCAL, f"--env=TYPED={text}", f"env_vars.OVERRIDDEN=a{text}", name, f"--out={out}")
    assert {f"env_vars.OVERRIDDEN=a{text}", name, f"--out={out}"} <= set(recorder.words)
    assert (recorder.variables["TYPED"], recorder.variables["OVERRIDDEN"]) == (text, f"a{text}")
    assert not (recorder.folder / "ran").exists()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_layout_and_bytes_that_are_not_utf8_arrive(recorder, launcher):
    layout, path = "model.pipeline_model_parallel_layout=Et*3|(tt|)*29,mL", os.fsdecode(b"--wandb_exp_name=caf\xe9")
    recorder.launch(launcher, "deepseek_v3_pretrain_256gpu_gb300_bf16 -pp 4 -vp 8 --force", layout, path)
    assert {layout, path} <= set(recorder.words)


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_recipe_in_a_python_file_travels_in_the_job(recorder, launcher, ending):
    source = recorder.folder / "my recipes.py"
    text = '''from perf_recipes.catalog import load_recipe
"""
END_OF_RECIPE
END_OF_NODE
$(touch ran) `x` '
"""
def mine():
    return load_recipe("llama3_8b_pretrain_8gpu_gb300_bf16")
'''.replace("\n", ending)
    source.write_bytes(text.encode())
    recorder.launch(launcher, "-ms 7", f"{source}:mine")
    assert (recorder.folder / "recipe").read_bytes() == text.encode()
    assert recorder.words[0].endswith("/recipe.py:mine")
    assert recorder.words[1:3] == ["-ms", "7"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_saved_config_travels_in_the_job(recorder, launcher):
    cfg = load_recipe("llama3_8b_pretrain_8gpu_gb300_bf16")
    cfg.logger.wandb_exp_name = "a 'b' $(c)"
    save_config(cfg, path := recorder.folder / "saved.yaml")
    recorder.launch(launcher, "", "--recipe", path)
    assert load_config(recorder.folder / "recipe") == cfg
    assert not any(str(path) in word for word in recorder.words)


def test_the_kubelet_gives_git_the_branch_as_typed():
    branch = "$(HOME)/$$ n"
    pod = pod_template(by_kind(written(f"trainjob {LOCAL} --clone https://git.example/a.git --branch", branch)))
    assert f"--branch={branch}" in map(as_the_kubelet_expands, pod["spec"]["initContainers"][0]["command"])
