import json
import shlex
import sys

import pytest
from support.commands import run_script

from perf_recipes.catalog import list_recipes
from perf_recipes.checks import check
from perf_recipes.resolve import needs, resolve
from perf_recipes.runtime import machine, preflight, provenance
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing
from perf_recipes.runtime.ranks import Ranks

TUNED = "deepseek_v3_pretrain_256gpu_vrnvl72_fp8mx"


def config(*words):
    return resolve(list(words), environ={}).config


def install(folder, name, version, source=""):
    """A package as pip leaves it."""
    module = name.replace("-", "_")
    (folder / module).mkdir()
    (folder / module / "__init__.py").write_text(f"raise SystemExit('it was imported')\n{source}")
    (folder / f"{module}-{version}.dist-info").mkdir()
    (folder / f"{module}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def test_a_complete_container_lacks_nothing():
    software = Software.complete("2.20.2", (10, 3))
    assert {recipe.name for recipe in list_recipes() if missing(config(recipe.name), software)} == set()


def test_one_message_names_libraries_versions_and_the_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(Software, "here", lambda: Software({needs.ENGINE: "2.16.0+4a1b"}, (9, 0)))
    monkeypatch.setattr(machine, "version_of", {"megatron-core": "0.18.0rc0"}.get)
    monkeypatch.setattr(machine, "visible_gpus", lambda: 4)
    findings = preflight.check_run(resolve([TUNED, "--backend", "nvidia"], environ={}), Ranks(0, 256, 0, 4), tmp_path)
    message = "\n".join(error.message for error in findings.errors)
    for expected in (
        "Megatron-Core 0.21.0 (found 0.18.0rc0)",
        preflight.OVERLAY,
        "NCCL EP dispatch needs transformer-engine 2.18 or newer (found 2.16.0+4a1b)",
        "MXFP8 needs a GPU of the Blackwell generation or later (this one has compute capability 9.0)",
        "Apex",
        "nvidia-cudnn-frontend",
    ):
        assert expected in message


@pytest.mark.parametrize(
    "recipe", [TUNED, "deepseek_v3_pretrain_4gpu_vrnvl72_nvfp4_proxy", "nemotron_3_super_pretrain_64gpu_b200_nvfp4"]
)
def test_each_way_to_do_without_a_feature_removes_the_need_and_passes_the_checks(recipe):
    for need in needs.needs(config(recipe)):
        resolution = resolve([recipe, *shlex.split(need.without)], environ={})
        portable = resolution.config.target.backend == "portable"
        assert portable or need.feature not in [other.feature for other in needs.needs(resolution.config)]
        assert portable or check(resolution).errors == [], need.feature


def test_libraries_are_found_without_importing_them(tmp_path, monkeypatch):
    install(tmp_path, "transformer-engine", "2.16.0")
    install(tmp_path, "deep_ep", "1.2.1", "from .hybrid_ep_buffer import HybridEPBuffer")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_ep", raising=False)
    versions = Software.here().versions
    assert (versions[needs.ENGINE], versions[needs.HYBRID_EP]) == ("2.16.0", "1.2.1")
    assert needs.DEEP_EP not in versions


def test_a_gpu_without_transformer_engine_is_no_silent_fallback(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "visible_gpus", lambda: 8)
    monkeypatch.setattr(Software, "here", lambda: Software({}, (9, 0)))
    resolution = preflight.choose_backend(resolve(["llama3_8b_pretrain_8gpu_gb300_bf16"], environ={}))
    first = preflight.check_run(resolution, Ranks(0, 8, 0, 8), tmp_path).errors[0]
    assert "transformer-engine 2.12 or newer (not installed)" in first.message
    assert "--backend portable" in first.message


def test_the_nvidia_backend_is_refused_before_torch_loads(tmp_path):
    install(tmp_path, "torch", "2.11.0")
    words = ["llama3_8b_pretrain_8gpu_gb300_bf16", "--proxy", "local", "--backend", "nvidia"]
    done = run_script(*words, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert (done.returncode, "needs a CUDA GPU" in done.stderr) == (2, True)


def test_the_record_of_a_run_has_its_tuning_and_no_secret(monkeypatch):
    cfg = config(TUNED)
    secrets = ("HF_TOKEN", "WANDB_API_KEY", "NCCL_AUTH_TOKEN", "MY_UNFORESEEN_NAME", "DATABASE_URL")
    for name, value in (cfg.env_vars | dict.fromkeys(secrets, "hunter2") | {"NCCL_DEBUG": "WARN"}).items():
        monkeypatch.setenv(name, str(value))
    record = provenance.describe(cfg)
    assert "hunter2" not in json.dumps(record)
    assert record["environment"].keys() >= {*cfg.env_vars, "NCCL_DEBUG"}
    assert record["versions"]["megatron-core"] == preflight.MEGATRON


@pytest.mark.parametrize(("nccl", "refused"), [("2.29.7", True), ("2.30.4", False), (None, False)])
def test_nccl_ep_is_refused_on_an_nccl_that_is_known_to_be_too_old(nccl, refused, monkeypatch):
    monkeypatch.setattr(machine, "version_of", {}.get)
    monkeypatch.setenv("NCCL_VERSION", nccl or "")
    found = {name: version for name, version in Software.here().versions.items() if name == needs.NCCL}
    others = {
        name: version for name, version in Software.complete("2.20.2", (10, 3)).versions.items() if name != needs.NCCL
    }
    problems = missing(config(TUNED), Software(others | found, (10, 3)))
    assert ["NCCL 2.30.4 or newer (found 2.29.7)" in problem.message for problem in problems] == [True] * refused
