"""Callbacks, and a user's own forward step and dataset."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import tiny
from support.runs import on_ranks
from support.user_code import Journal, doubling_step, mean_loss_step, on_rank, run, samples

from perf_recipes.cli import main
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.runtime import Callback, forward_step
from perf_recipes.runtime.checkpoints import store


def config(steps=4, **checkpoint):
    cfg = tiny.llama()
    cfg.model.num_layers = 2
    cfg.train.train_iters = cfg.scheduler.lr_decay_iters = steps
    cfg.checkpoint.update(**checkpoint)
    return cfg


def losses(records):
    return [record.loss for record in records]


def saved_steps(out):
    return sorted(store.read_manifest(path).step for path in store.under(out))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(config(), tmp_path_factory.mktemp("plain"))


def test_what_a_user_imports_does_not_load_torch():
    code = "import sys; from perf_recipes.runtime import Callback, forward_step; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("in_background", [False, True])
def test_hooks_come_in_order_and_change_nothing(tmp_path, plain, in_background):
    cfg, journal = config(save_interval=2, async_save=in_background, most_recent_k=1), Journal()
    cfg.train.update(eval_interval=3, eval_iters=1)
    assert losses(run(cfg, tmp_path, callbacks=[Callback(), journal])) == losses(plain)
    steps = [("start", 0), ("step", 1), ("step", 2), ("step", 3), ("eval", 3), ("step", 4), ("eval", 4)]
    assert [call for call in journal.calls if call != ("save", 2)] == [*steps, ("save", 4), ("end", 4)]
    assert journal.calls.index(("save", 2)) in (range(3, 8) if in_background else [3])
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert journal.losses == {row["step"]: row["validation_loss"] for row in rows if "validation_loss" in row}


@pytest.mark.parametrize("at", [("start", 0), ("step", 1), ("save", 2)])
def test_a_stopped_run_returns_is_incomplete_and_resumes(tmp_path, capsys, plain, at):
    cfg, journal = config(save_interval=2, async_save=False), Journal(stop_at=at)
    cfg.logger.log_interval = 3
    first = run(cfg, tmp_path, callbacks=[journal])
    assert (len(first), journal.calls[-1], saved_steps(tmp_path)) == (at[1], ("end", at[1]), [at[1]][: at[1]])
    capsys.readouterr()
    main(["report", str(tmp_path), "--json"])
    (report,) = json.loads(capsys.readouterr().out)["runs"]
    assert (report["result"], report["first_error"], report["steps"]) == ("INCOMPLETE", None, at[1])
    assert "stopped by a callback" in " ".join(report["reasons"])
    assert losses(first + run(cfg, tmp_path)) == losses(plain)


def test_a_run_that_does_not_save_stops_without_saving(tmp_path):
    assert len(run(config(), tmp_path, callbacks=[Journal(stop_at=("step", 2))])) == 2
    assert saved_steps(tmp_path) == []


def test_one_ranks_callback_stops_a_pipeline_whose_step_is_the_users(tmp_path):
    cfg = config(save_interval=100)
    cfg.model.pipeline_model_parallel_size = 2
    arguments = [{"forward_step": doubling_step} for _ in range(2)]
    arguments[1]["callbacks"] = [Journal(stop_at=("step", 2))]
    (first, _), (last, (journal,)) = on_ranks(2, on_rank, cfg, tmp_path, arguments)
    assert len(first) == 2
    assert losses(first) == losses(last)
    assert [record.other_losses["doubled"] / 2 for record in first] == pytest.approx(losses(first))
    assert (journal.calls[-2:], saved_steps(tmp_path)) == ([("save", 2), ("end", 2)], [2])


def test_an_exception_in_a_callback_fails_the_run_and_keeps_the_save_in_progress(tmp_path):
    with pytest.raises(TrainingError, match=r"Journal.on_train_step_end failed on rank 0 after step 3: KeyError") as e:
        run(config(save_interval=2), tmp_path, callbacks=[Journal(fail_at=("step", 3))])
    assert isinstance(e.value.__cause__, KeyError)
    assert saved_steps(tmp_path) == [2]
    assert "run failed: The callback" in (tmp_path / "train.log").read_text()


@pytest.mark.sweep
def test_every_rank_names_the_callback_that_failed_on_one(tmp_path):
    results = on_ranks(2, on_rank, config(), tmp_path, [{}, {"callbacks": [Journal(fail_at=("step", 2))]}])
    assert all("Journal.on_train_step_end failed on rank 1" in text for text, _ in results)


def test_both_forms_of_loss_func_train_and_are_logged(tmp_path, plain):
    older = run(config(), tmp_path / "older", forward_step=mean_loss_step)
    assert losses(older) == pytest.approx(losses(plain), rel=1e-5)
    assert older[0].grad_norm == pytest.approx(plain[0].grad_norm, rel=1e-5)
    (doubled,) = run(config(1), tmp_path / "doubled", forward_step=doubling_step)
    expected = (plain[0].loss, 2 * plain[0].loss, 2 * plain[0].grad_norm)
    assert (doubled.loss, doubled.other_losses["doubled"], doubled.grad_norm) == pytest.approx(expected, rel=1e-5)
    assert "custom forward_step: doubling_step" in (tmp_path / "doubled/train.log").read_text()
    assert json.loads((tmp_path / "doubled/environment.json").read_text())["custom"] == {
        "forward_step": "doubling_step"
    }


class Finite:
    """It has no length, and ends with the run."""

    def __getitem__(self, number):
        return samples(16)[number].tolist()


@pytest.mark.parametrize(
    ("source", "rows"),
    [(samples(5), samples(5)), (torch.from_numpy(samples(5)), samples(5)), (Finite(), samples(16))],
    ids=["array", "tensor", "no length"],
)
def test_a_dataset_is_read_in_order_and_cycled(tmp_path, source, rows):
    cfg, seen, held_out = config(2), {True: [], False: []}, samples(8, seed=1)
    cfg.train.update(eval_interval=2, eval_iters=1)

    def watching(data_iterator, model):
        batch = next(data_iterator)
        seen[model.training] += torch.cat([batch["tokens"], batch["labels"][:, -1:]], 1).tolist()
        return forward_step(iter([batch]), model)

    run(cfg, tmp_path, forward_step=watching, dataset={"train": source, "valid": list(held_out)})
    assert seen == {True: np.resize(rows, (16, 17)).tolist(), False: held_out.tolist()}
    assert "custom dataset: " in (tmp_path / "train.log").read_text()


BAD_ARGUMENTS = {
    "Did you mean on_train_step_end": {"callbacks": [SimpleNamespace(on_step_end=lambda context: None)]},
    "Pass an instance": {"callbacks": [Journal]},
    "has no hook": {"callbacks": [losses]},
    "not a list": {"callbacks": Journal()},
    "one argument": {"callbacks": [SimpleNamespace(on_train_end=lambda: None)]},
    r"\(data_iterator, model\)": {"forward_step": lambda state, data_iterator, model: None},
    "must be 17 token ids": {"dataset": samples(3, length=16)},
    "is a dict": {"dataset": [{"input_ids": [1] * 17}]},
    "token id 256": {"dataset": [[256] * 17]},
    "token id -1": {"dataset": [[-1] * 17]},
    "must be integers": {"dataset": [[0.5] * 17]},
    "is empty": {"dataset": []},
    "samples by number": {"dataset": iter([])},
    "'validation'": {"dataset": {"train": samples(1), "validation": samples(1)}},
}


@pytest.mark.parametrize("words", BAD_ARGUMENTS)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, words):
    with pytest.raises(ConfigError, match=words):
        run(config(), tmp_path / "run", **BAD_ARGUMENTS[words])
    assert not (tmp_path / "run").exists()


BAD_LATER = {
    "Sample 9 of the dataset contains token id 300": {"dataset": [[1] * 17] * 9 + [[300] * 17]},
    "loss_func must return": {"forward_step": lambda data, model: (mean_loss_step(data, model)[0], torch.mean)},
    r"Return \(output, loss_func\)": {"forward_step": lambda data, model: mean_loss_step(data, model)[0]},
}


@pytest.mark.parametrize("words", BAD_LATER)
def test_what_shows_only_in_training_is_a_sentence_too(tmp_path, words):
    with pytest.raises(ConfigError, match=words):
        run(config(), tmp_path, **BAD_LATER[words])
