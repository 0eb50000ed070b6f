"""The scripts in `examples/` run as they stand."""

import json
import re
import sys
from pydoc_data.topics import topics

from support.commands import ROOT, metrics, run

from perf_recipes import load_config, plan


def example(name, *arguments):
    done = run(sys.executable, ROOT / "examples" / name, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_edited_recipe_trains_until_its_callback_stops_it(tmp_path):
    example("edit_and_train.py", tmp_path / "run")
    losses = [row["loss"] for row in metrics(tmp_path / "run")]
    assert losses[-1] < 4.5 <= min(losses[:-1])
    assert load_config(tmp_path / "run" / "config.yaml").scheduler.lr_decay_iters == 10_000


def test_an_own_model_goes_from_text_to_generated_text(tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    printed = example("own_model.py", tmp_path / "book.txt", tmp_path / "out")
    rows = metrics(tmp_path / "out" / "run")
    assert rows[-1]["validation_loss"] < rows[0]["loss"] - 0.5
    assert json.loads((tmp_path / "out" / "model" / "config.json").read_text())["vocab_size"] == 512
    assert re.search(r"Generated: .The.{15}", printed)


def test_a_sweep_prints_each_plan():
    rows = [line.split() for line in example("sweep.py").splitlines()[1:]]
    found = {tuple(row[:3]): row[3] for row in rows}
    assert len(found) == 16 and found["a100", "fp8_cs", "8192"] == "refused:"
    assert found["h100", "bf16", "8192"] == f"{plan('llama3_8b_pretrain_8gpu_h100_bf16').tokens_per_s_per_gpu:,.0f}"
