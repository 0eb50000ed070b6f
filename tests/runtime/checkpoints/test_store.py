"""What a run does with the checkpoints that it finds."""

import dataclasses
import io
import json
import os
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny
from support.commands import metrics
from support.jobs import assert_identical, finish

from perf_recipes.errors import ConfigError
from perf_recipes.runtime import run_folder
from perf_recipes.runtime.checkpoints import store
from perf_recipes.runtime.checkpoints.optimizer_state import join_remainder, remainder
from perf_recipes.runtime.checkpoints.reader import reader


def config():
    cfg = tiny.llama()
    cfg.checkpoint.update(save_interval=1, most_recent_k=2)
    return cfg


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    finish(config(), folder := tmp_path_factory.mktemp("store") / "run")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def newest(run):
    return store.listed(run / "checkpoints")[0]


def test_the_last_two_are_kept_and_a_finished_run_is_left_alone(run, original):
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["iter_0000002", "iter_0000003"]
    assert "the checkpoint has all 3 steps" in finish(config(), run)
    assert metrics(run) == metrics(original)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, original):
    flip_a_bit(newest(run) / "__0_0.distcp")
    (run / "checkpoints" / ".partial-iter_0000009").mkdir()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    output = finish(config(), run)
    assert "iter_0000003 is damaged: __0_0.distcp does not match its checksum" in output
    assert sorted(os.listdir(run / "checkpoints")) == ["iter_0000002", "iter_0000003", "iter_0000003.damaged"]  # noqa: PTH208
    assert [row["loss"] for row in metrics(run)] == [row["loss"] for row in metrics(original)]
    assert_identical(run, original)


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda file: os.truncate(file, 10)])
def test_any_damage_to_any_file_is_found(run, original, damage):
    for file in sorted(newest(run).iterdir()):
        damage(file)
        with pytest.raises(ConfigError, match=f"is damaged: {file.name} .* Use the previous checkpoint"):
            store.find(run)
        shutil.copy(newest(original) / file.name, file)
    assert store.find(run) == newest(run)


def test_when_all_are_damaged_nothing_starts_or_is_lost(run, original):
    for path in store.listed(run / "checkpoints"):
        (path / ".metadata").unlink()
    assert "Every checkpoint in" in finish(config(), run, status=1)
    assert (len(store.listed(run / "checkpoints")), metrics(run)) == (2, metrics(original))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (
            ["--num_layers", 2, "--hidden_size", 64],
            "model.num_layers was 4 and is 2; model.hidden_size was 32 and is 64",
        ),
        (["optimizer.optimizer=sgd"], "Set optimizer.optimizer=adam"),
    ],
)
def test_a_run_that_cannot_continue_is_refused_and_changes_nothing(run, original, words, named):
    assert named in finish(config(), run, *words, status=2)
    assert (run / "config.yaml").read_text() == (original / "config.yaml").read_text()


def test_a_later_format_is_refused_and_not_taken_for_damage(run):
    manifest = newest(run) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "checkpoint format 99" in finish(config(), run, status=2)


def test_two_runs_cannot_share_a_folder(run):
    with run_folder.locked(run):
        assert f"Another run is using {run} (process {os.getpid()}" in finish(config(), run, status=2)


class Payload:
    def __init__(self, proof):
        self.proof = proof

    def __reduce__(self):
        return os.mkdir, (str(self.proof),)


def in_metadata(path, payload):
    (path / ".metadata").write_bytes(pickle.dumps(payload))


def in_an_object(path, payload):
    metadata, content = reader(path).read_metadata(), io.BytesIO()
    torch.save([payload], content)
    (path / "extra.distcp").write_bytes(content.getvalue())
    index = next(index for index in metadata.storage_data if index.fqn.startswith("rng_state"))
    where = {"relative_path": "extra.distcp", "offset": 0, "length": len(content.getvalue())}
    metadata.storage_data[index] = dataclasses.replace(metadata.storage_data[index], **where)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("plant", [in_metadata, in_an_object])
def test_code_in_a_checkpoint_with_valid_checksums_is_not_run(run, plant):
    path, manifest = newest(run), store.read_manifest(newest(run))
    plant(path, Payload(run / "proof"))
    manifest.files.update({name: store.fingerprint(path / name) for name in manifest.files})
    path.rename(store.hidden(path))
    store.publish(path, manifest)
    assert "contains pickled objects that could run code" in finish(config(), run, status=1)
    assert not (run / "proof").exists()


@settings(derandomize=True, deadline=None)
@given(st.floats(width=32, min_value=-1e9, max_value=1e9))
def test_a_master_weight_survives_transformer_engines_split(value):
    master = torch.tensor([value])
    low, high = master.view(torch.int16)  # as its Adam kernel splits one: the high half is rounded by the low's sign
    weight = (high + (low < 0)).reshape(1).view(torch.bfloat16)
    assert remainder(weight, master).item() == low.item()
    assert torch.equal(join_remainder(weight, low.reshape(1)), master)
