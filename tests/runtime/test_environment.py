import contextlib
import os

import pytest
from support.command_lines import resolved

from perf_recipes import train
from perf_recipes.runtime.environment import own_gpu_only, too_late
from perf_recipes.runtime.ranks import Ranks

NCCL_EP, THIRD_OF_FOUR = "deepseek_v3_pretrain_256gpu_gb300_fp8mx", Ranks(6, 256, 2, 4)
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


@pytest.mark.parametrize(
    ("line", "before", "during"),
    [
        (NCCL_EP, None, "2"),
        (NCCL_EP, "4,5,6,7", "6"),
        (NCCL_EP, "GPU-a, GPU-b, GPU-c, GPU-d", "GPU-c"),
        (NCCL_EP, "3", "3"),
        (f"{NCCL_EP} --moe_flex_dispatcher_backend hybridep", "4,5,6,7", "4,5,6,7"),
        ("llama3_8b_pretrain_8gpu_gb300_bf16", None, None),
    ],
)
def test_only_under_nccl_ep_does_a_rank_see_one_gpu(line, before, during, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", before or "")
    if before is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with own_gpu_only(resolved(line).config, THIRD_OF_FOUR):
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == during
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == before


def test_once_cuda_has_started_it_is_too_late_and_the_log_says_so(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    with own_gpu_only(resolved(NCCL_EP).config, THIRD_OF_FOUR) as note:
        assert note.startswith("warning: ") and os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"


@pytest.mark.parametrize(("started", "exported", "named"), [(True, "1", 1), (True, "32", 0), (False, "1", 0)])
def test_the_log_names_a_variable_that_cuda_has_read_already(started, exported, named, monkeypatch):
    cfg = resolved(NCCL_EP).config
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: started)
    monkeypatch.setenv(CONNECTIONS, exported)
    assert (too_late(cfg) or "").count(CONNECTIONS) == named


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_leaves_no_variable_to_win_over_the_next_recipes(fails, tmp_path, monkeypatch):
    during = {}
    monkeypatch.delenv(CONNECTIONS, raising=False)

    class Watcher:
        def on_train_start(self, context):
            during.update(os.environ)
            if fails:
                raise ValueError("the user's own")

    words = ["llama3_8b_pretrain_8gpu_h100_bf16", "--proxy", "local", "-ms", "1", f"env_vars.{CONNECTIONS}=8"]
    with pytest.raises(Exception, match="the user's own") if fails else contextlib.nullcontext():
        train(words, tmp_path, callbacks=[Watcher()])
    assert during[CONNECTIONS] == "8" and CONNECTIONS not in os.environ
