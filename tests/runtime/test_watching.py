"""What a watched run writes, read back with TensorBoard's, W&B's and torch's own formats."""

import gzip
import json
import pickle
import struct
import sys
from unittest import mock

import pytest
import torch
from support import tiny
from support.runs import trainer

from perf_recipes.errors import ConfigError
from perf_recipes.runtime import StepRecord, machine
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.watching import watching, watching_problems

SECOND_RANK = Ranks(1, 2, 1, 2)
SECRET = "0123456789abcdef" * 2 + "5ec2e7ed"


def report(cfg, folder, steps, loss, ranks=None):
    """Steps whose loss is `loss` plus their number, with a validation after each even one."""
    with watching(cfg, ranks or Ranks(), folder, steps[0] - 1) as watch:
        for step in steps:
            watch.before_step(step)
            watch.after_step(StepRecord(step, loss + step, 0.5, 2.0, 1e-3, {"mtp_1 loss": 3.0}, False))
            if step % 2 == 0:
                watch.validation(step, -loss - step)


def test_tensorboard_replaces_the_steps_that_a_resumed_run_repeats(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cfg = tiny.llama()
    cfg.logger.tensorboard_dir = "curves"
    report(cfg, tmp_path, range(1, 7), 100)
    report(cfg, tmp_path, range(3, 5), 200)
    events = EventAccumulator(str(tmp_path / "curves")).Reload()

    def curve(name):
        return [(point.step, point.value) for point in events.Scalars(name)]

    assert curve("lm loss") == [(1, 101), (2, 102), (3, 203), (4, 204)]
    assert curve("lm loss validation") == [(2, -102), (4, -204)]
    assert curve("tokens-per-second")[0] == (1, 8 * 16 / 2.0)
    assert curve("mtp_1 loss")[0] == (1, 3.0)


def test_a_resumed_run_continues_its_mlflow_run(monkeypatch, tmp_path):
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID"):  # which MLflow exports
        monkeypatch.setenv(name, "")
    import mlflow

    cfg, uri = tiny.llama(), (tmp_path / "store").as_uri()
    cfg.logger.update(mlflow_experiment="tries", mlflow_tracking_uri=uri, mlflow_tags={"team": "a"})
    report(cfg, tmp_path, range(1, 3), 100)
    report(cfg, tmp_path, range(3, 5), 200)
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs(client.get_experiment_by_name("tries").experiment_id)
    curve = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "lm loss"))
    assert curve == [(1, 101), (2, 102), (3, 203), (4, 204)]
    assert (run.data.tags["team"], run.data.params["model.seq_length"], run.info.status) == ("a", "16", "FINISHED")
    with pytest.raises(ConfigError, match="Export MLFLOW_TRACKING_URI"):
        cfg.logger.mlflow_tracking_uri = "https://me:hunter2@example.invalid"


@pytest.fixture
def offline(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": SECRET}
    settings |= {f"{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield wandb
    wandb.teardown()


def wandb_records(file):
    """The file is a LevelDB log, in blocks of 32 KiB, of W&B's protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def wandb_session(file):
    records = [*wandb_records(file)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        | {"step": record.history.step.num}
        for record in records
        if record.HasField("history")
    ]
    return next(record.run for record in records if record.HasField("run")), rows


def test_a_resumed_run_rewinds_its_wandb_run_and_no_key_is_stored(offline, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["run_script.py", f"env_vars.HF_TOKEN={SECRET}"])
    cfg = tiny.llama()
    cfg.logger.update(wandb_project="pretraining", wandb_exp_name="first try")
    cfg.env_vars["ANY_NAME"] = SECRET
    sessions, seen = [], set()
    for steps, loss in ((range(1, 5), 100), (range(3, 5), 200), (range(1, 2), 300)):
        report(cfg, tmp_path, steps, loss)
        (file,) = set(tmp_path.glob("wandb/offline-run-*/*.wandb")) - seen
        seen.add(file)
        sessions.append(wandb_session(file))
    (first, rows), (resumed, later_rows), (fresh, _) = sessions

    assert (first.project, first.display_name) == ("pretraining", "first try")
    assert {item.key: item.value_json for item in first.config.update}["model.hidden_size"] == "32"
    assert [(row["step"], row["lm loss"]) for row in rows] == [(1, 101), (2, 102), (3, 103), (4, 104)]
    assert rows[1]["lm loss validation"] == -102
    assert first.run_id == resumed.run_id != fresh.run_id
    assert (resumed.branch_point.run, resumed.branch_point.value) == (first.run_id, 2)
    assert [(row["step"], row["lm loss"]) for row in later_rows] == [(3, 203), (4, 204)]
    offline.teardown()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_wandb_goes_on_where_it_cannot_rewind_and_says_why_it_cannot_start(offline, monkeypatch, tmp_path):
    cfg = tiny.llama()
    cfg.logger.wandb_project = "pretraining"
    (tmp_path / "wandb-run.json").write_text('{"format_version": 1, "id": "abc"}')
    init = mock.Mock(side_effect=[offline.errors.CommError("no"), mock.MagicMock(), offline.Error("No API key.")])
    monkeypatch.setattr(offline, "init", init)
    with pytest.warns(UserWarning, match="could not rewind"):
        report(cfg, tmp_path, range(3, 4), 0)
    assert (init.call_args.kwargs["id"], init.call_args.kwargs["resume"]) == ("abc", "allow")
    with pytest.raises(ConfigError, match=r"No API key\. Export WANDB_API_KEY"):
        report(cfg, tmp_path, range(1, 2), 0)


def test_nothing_is_written_unasked_or_by_other_ranks(tmp_path):
    cfg = tiny.llama()
    report(cfg, tmp_path, range(1, 13), 0)
    cfg.logger.update(tensorboard_dir="curves", wandb_project="pretraining")
    cfg.profiling.use_pytorch_profiler = True
    with mock.patch.dict(sys.modules, wandb=None):
        report(cfg, tmp_path, range(1, 13), 0, SECOND_RANK)
    assert not [*tmp_path.iterdir()]


def train(cfg, folder, device):
    with trainer(cfg, device) as started, watching(cfg, Ranks(), folder, 0) as watch:
        for step in range(1, 4):
            watch.before_step(step)
            watch.after_step(started.step())


def trace(folder, rank=0):
    """The steps that a trace marks, and all its events."""
    events = json.loads(gzip.decompress((folder / f"profiles/rank{rank}.pt.trace.json.gz").read_bytes()))["traceEvents"]
    return sorted({event["name"] for event in events if event.get("name", "").startswith("step ")}), events


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
def test_the_trace_holds_the_chosen_steps(device, tmp_path):
    cfg = tiny.llama()
    cfg.profiling.update(use_pytorch_profiler=True, profile_step_start=1, profile_step_end=2)
    train(cfg, tmp_path, device)
    steps, events = trace(tmp_path)
    assert steps == ["step 2"]
    assert any(event.get("name") == "aten::mm" for event in events)
    assert any(event.get("cat") == "kernel" for event in events) == (device == "cuda")


def test_a_run_that_resumes_and_ends_within_the_window_leaves_its_part(tmp_path):
    cfg = tiny.llama()
    cfg.profiling.update(use_pytorch_profiler=True, profile_step_start=1, profile_step_end=9, profile_ranks=[1])
    report(cfg, tmp_path, range(4, 6), 0, SECOND_RANK)
    assert trace(tmp_path, 1)[0] == ["step 4", "step 5"]


def test_nsight_and_the_allocator_are_called_in_order(monkeypatch, tmp_path):
    calls = mock.Mock()
    monkeypatch.setattr(torch.cuda.profiler, "start", calls.start)
    monkeypatch.setattr(torch.cuda.profiler, "stop", calls.stop)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", calls.push)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", calls.pop)
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", calls.record)
    monkeypatch.setattr(torch.cuda.memory, "_dump_snapshot", calls.dump)
    cfg = tiny.llama()
    cfg.profiling.update(use_nsys_profiler=True, record_memory_history=True, profile_step_start=1, profile_step_end=3)
    report(cfg, tmp_path, range(1, 6), 0)
    assert " ".join(call[0] for call in calls.mock_calls) == "record start push pop push pop dump record stop"
    assert [call.args for call in calls.push.mock_calls] == [("step 2",), ("step 3",)]

    calls.reset_mock()
    with pytest.raises(torch.OutOfMemoryError), watching(cfg, Ranks(), tmp_path, 0):
        raise torch.OutOfMemoryError
    calls.dump.assert_called_once_with(str(tmp_path / "profiles/memory_0.pickle"))


@pytest.mark.device
def test_nsight_ranges_run_and_the_snapshot_has_allocations(tmp_path):
    cfg = tiny.llama()
    cfg.profiling.update(use_nsys_profiler=True, record_memory_history=True, profile_step_start=1, profile_step_end=2)
    train(cfg, tmp_path, "cuda")
    snapshot = pickle.loads((tmp_path / "profiles/memory_0.pickle").read_bytes())
    assert snapshot["segments"]
    assert any(event["action"] == "alloc" and event["frames"] for event in snapshot["device_traces"][0])


def test_what_the_machine_lacks_is_named(monkeypatch, tmp_path):
    cfg = tiny.llama()
    monkeypatch.setattr(machine, "installed", lambda _: False)
    monkeypatch.setattr(machine, "visible_gpus", lambda: 0)
    assert not [*watching_problems(cfg, Ranks(), tmp_path)]
    (tmp_path / "file").touch()
    cfg.logger.update(tensorboard_dir="file/curves", wandb_project="pretraining")
    cfg.profiling.update(use_nsys_profiler=True, record_memory_history=True)
    messages = [problem.message for problem in watching_problems(cfg, Ranks(), tmp_path)]
    expected = ["[tensorboard] extra", "[wandb] extra", "is not a directory", "needs a CUDA GPU", "needs a CUDA GPU"]
    assert all(part in message for part, message in zip(expected, messages, strict=True))
