"""Input that cannot be read is refused with a sentence that names the cause."""

import pytest
from support.command_lines import DEEPSEEK, LLAMA, resolved

from perf_recipes import ConfigError
from perf_recipes.checks import check, failure_summary, summary

CASES = {
    f"{LLAMA} model.hiden_size=1": "Unknown key model.hiden_size. Did you mean model.hidden_size?",
    f"{LLAMA} hidden_size=1": "Did you mean model.hidden_size?",
    f"{LLAMA} model.lr=1": "Did you mean optimizer.lr?",
    f"{LLAMA} +xyz.abc=1": "A key is SECTION.NAME",
    f"{LLAMA} model.hidden_size=wide": "model.hidden_size must be a whole number of at least 1, not 'wide'",
    f"{LLAMA} model.hidden_size=1,2": "several values for one run",
    f"{LLAMA} model.recompute_modules=[mlp": "Cannot read model.recompute_modules=[mlp",
    f"{LLAMA} model.hidden_size": "neither a flag nor an override",
    f"{LLAMA} ~model.hidden_size": "not null",
    f"{LLAMA} dataset.num_workers=4": "would have no effect",
    f"{LLAMA} -tp 0": "at least 1, not 0",
    f"{LLAMA} -ng -4": "at least 1, not -4",
    f"{LLAMA} -tp two": "must be a whole number, not 'two'",
    f"{LLAMA} --nccl_ub maybe": "must be true or false",
    f"{LLAMA} --cuda_graph_impl fast": "one of none, local, transformer_engine, full_iteration",
    f"{LLAMA} -ms 5 train.train_iters=6": "-ms 5 and train.train_iters=6 both set train.train_iters, and disagree",
    f"{LLAMA} model.seq_length=8 dataset.seq_length=16": "disagree",
    f"{LLAMA} --nsys_trace cuda": "start the job under `nsys profile",
    f"{LLAMA} --dataset_paths 0.7 web code": "a weight before every path, or before none",
    f"{LLAMA} --gres=gpu:8": "--gres is not supported",
    f"{LLAMA} --most_recent_k 0": "one of -1, or a whole number of at least 1, not 0",
    f"{LLAMA} -cps false -cpi 5": "both set checkpoint.save_interval, and disagree",
    f"{LLAMA} checkpoint.ckpt_format=zarr": "must be one of torch_dist, not 'zarr'",
    f"{LLAMA} --max_step 3": "Unknown flag --max_step. Did you mean --max_steps?",
    f"{LLAMA} --task sft": "invalid choice",
    f"{LLAMA} --first_k_dense_replace 1": "requires a transformer with MoE layers",
    f"{LLAMA} -g h100 target.gpu=h200": "-g h100 and target.gpu=h200 both set target.gpu",
    f"{LLAMA} --proxy local -ng 64": "Give --nproc instead",
    f"{LLAMA} --proxy local -ng 2 --nproc 4": "disagree",
    f"{DEEPSEEK} model.pipeline_model_parallel_layout=t*999999999": "more than 10,000 layers",
    f"--recipe {LLAMA} -m deepseek": "both choose a recipe",
    "llama3_8b_pretrain_8gpu_gb300_bf17": f"Did you mean {LLAMA}?",
    "missing.yaml": "Cannot read missing.yaml",
    "missing.py:mine": "There is no file missing.py",
    "-tp 2": "No recipe was chosen",
    "-m deepseek -s v3": "No GPU was chosen",
    "-m deepseek -s v9 -g gb300": "Unknown model -m deepseek -s v9",
    "-m llama3 -g gb300": "matches several models",
    "-m deepseek -s v3 -g v100": "Unknown GPU -g v100. Choose from h100",
    "-m deepseek -s v3 -g gb300 -c fp7": "Unknown precision -c fp7. Choose from bf16, fp8_cs",
    "-m deepseek -s v3 -g h100 -c nvfp4": "no recipe for deepseek_v3 on h100 with -c nvfp4",
}


@pytest.mark.parametrize("line", CASES)
def test_it_is_refused(line):
    with pytest.raises(ConfigError) as refusal:
        resolved(line)
    assert CASES[line] in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "words",
    ["-wdk hush", "--wandb_key=hush", "-hf hush", "env_vars.HF_TOKEN=hush", "+env_vars.WANDB_API_KEY='hush['"]
    + [f"env_vars.{name}=hush" for name in ("AWS_SECRET_ACCESS_KEY", "db_password")],
)
def test_a_secret_is_refused_without_being_repeated(words):
    with pytest.raises(ConfigError, match=r"[Ee]xport \w+") as refusal:
        resolved(f"{LLAMA} {words}")
    assert "hush" not in str(failure_summary(refusal.value))


def test_a_secret_in_a_recipe_is_refused_and_names_like_one_are_not(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from perf_recipes.catalog import load_recipe\n"
        f"def mine():\n    cfg = load_recipe({LLAMA!r})\n    cfg.env_vars['HF_TOKEN'] = 'hush'\n    return cfg\n"
    )
    with pytest.raises(ConfigError, match="Export HF_TOKEN instead"):
        resolved(f"{tmp_path}/mine.py:mine")
    for name in ("NCCL_IB_PKEY", "TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        assert resolved(f"{LLAMA} env_vars.{name}=1").config.env_vars[name] == 1


def test_a_refusal_has_the_same_json_shape_as_a_result():
    with pytest.raises(ConfigError) as refusal:
        resolved(f"{LLAMA} model.hiden_size=1")
    failure, resolution = failure_summary(refusal.value), resolved(LLAMA)
    assert failure.keys() == summary(resolution, check(resolution)).keys()
    assert (failure["ok"], failure["errors"][0]["keys"]) == (False, ["model.hiden_size"])
