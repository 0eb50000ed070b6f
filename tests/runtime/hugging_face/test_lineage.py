"""The tokenizer and the context length, from prepared data or a source model through runs to Transformers."""

import json
import pydoc_data.topics
import shutil

import pytest
import transformers
from support import indexed
from support.command_lines import LLAMA, resolved
from support.jobs import Job
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from perf_recipes import ConfigError
from perf_recipes.checks import check
from perf_recipes.config import load_config, save_config
from perf_recipes.data import prepare
from perf_recipes.runtime import train
from perf_recipes.runtime.hugging_face import export

TEXT = pydoc_data.topics.topics["objects"] * 3
SIZES = {"ours": 384, "same size": 384, "small": 260}
HERE = "--backend portable -ng 1 -tp 1 -pp 1 -cp 1 -mb 1 -gb 1 -sl 16 mixed_precision.bf16=false -cps true"
PROXY = f"{LLAMA} --proxy local -sl 16 -gb 2 -cps true"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For each name, a folder with a tokenizer and the tokens that it made. One has a model too."""
    root = tmp_path_factory.mktemp("lineage")
    (root / "text").write_text(TEXT)
    for name, size in SIZES.items():
        (folder := root / name.replace(" ", "-")).mkdir()
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
        tokenizer.train_from_iterator([TEXT if name == "ours" else TEXT[::-1]], trainer)
        tokenizer.save(str(folder / "tokenizer.json"))
        prepare([root / "text"], folder / "tokens", str(folder), eod_token="</s>")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=384, max_position_embeddings=8192, bos_token_id=0, eos_token_id=1, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(root / "ours")
    return root


def data(*folders):
    return "--data indexed --dataset_paths " + " ".join(f"{folder}/tokens" for folder in folders)


def trained(line, out):
    job = Job([*line.split(), "--out", out])
    assert job.wait() == [0], job.output
    assert "Warning" not in job.output
    return out


def assert_exported(run, tokenizer, length, bos):
    folder = export(run, run.with_name(f"{run.name}-model")).folder
    config, loaded = transformers.AutoConfig.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert (config.max_position_embeddings, config.bos_token_id, config.eos_token_id) == (length, bos, 1)
    assert loaded(TEXT[:500]).input_ids == Tokenizer.from_file(f"{tokenizer}/tokenizer.json").encode(TEXT[:500]).ids
    assert loaded.eos_token == "</s>"
    return config


def test_a_source_models_context_and_tokenizer_outlive_it_through_a_resume_and_a_chain(made, tmp_path):
    source = shutil.copytree(made / "ours", tmp_path / "source")
    shape = "--num_layers 1 --hidden_size 32 model.ffn_hidden_size=64 model.num_attention_heads=2 --vocab_size 384"
    line = f"{LLAMA} {HERE} {shape} model.num_query_groups=2 model.kv_channels=16 model.rotary_base=10000"
    line += " model.layernorm_epsilon=1e-6"
    trained(f"{line} --pretrained_checkpoint {source} -ms 1", tmp_path / "first")
    shutil.rmtree(source)
    trained(f"{line} -ms 2", tmp_path / "first")
    trained(f"{line} --pretrained_checkpoint {tmp_path}/first -ms 1 {data(made / 'ours')}", tmp_path / "second")
    for run in ("first", "second"):
        assert_exported(tmp_path / run, made / "ours", 8192, bos=0)


def test_an_architecture_brings_its_context_and_tokenizer(made, tmp_path):
    line = f"{LLAMA} {HERE} --hf-model {made}/ours -ms 1"
    assert [warning for warning in check(resolved(line)).warnings if "tokenizer" in warning.message] == []
    assert_exported(trained(line, tmp_path / "run"), made / "ours", 8192, bos=0)
    assert resolved(f"{line} -sl 16384".replace("-sl 16 ", "")).config.model.max_position_embeddings == 16384


def test_prepared_data_gives_the_vocabulary_and_the_tokenizer(made, tmp_path):
    line = f"{PROXY} {data(made / 'small')} -ms 1 model.max_position_embeddings=64"
    run = trained(line, tmp_path / "run")
    assert assert_exported(run, made / "small", 64, bos=None).vocab_size == 260
    with pytest.raises(ConfigError, match=r"ours \(384 tokens\) has other tokens than .*small \(260 tokens\)"):
        export(run, tmp_path / "other", tokenizer=str(made / "ours"))
    export(run, tmp_path / "same", tokenizer=str(made / "small"))

    following = trained(f"{PROXY} {data(made / 'small')} -ms 1 --pretrained_checkpoint {run}", tmp_path / "next")
    assert load_config(following / "config.yaml").model.vocab_size == 260
    for words, out in ((f"--pretrained_checkpoint {run}", tmp_path / "new"), ("", run)):
        with pytest.raises(ConfigError, match=r"weights in .* were trained with .*small|outside model.vocab_size=260"):
            train(resolved(f"{PROXY} {data(made / 'ours')} -ms 2 {words}"), out)


def errors(line):
    return " ".join(error.message for error in check(resolved(line)).errors)


def test_the_vocabulary_follows_unless_it_is_set_or_the_weights_have_one(made, tmp_path):
    line = f"{PROXY} {data(made / 'small')}"
    (change,) = [one for one in resolved(line).adapted if one.key == "model.vocab_size"]
    assert (change.new, f"{made}/small" in change.why) == (260, True)
    assert resolved(f"{line} --pretrained_checkpoint someone/model").config.model.vocab_size == change.old
    save_config(resolved(f"{line} --vocab_size 512").config, tmp_path / "saved.yaml")
    assert resolved(f"{tmp_path}/saved.yaml").config.model.vocab_size == 512


def test_other_tokenizers_are_noticed(made, tmp_path):
    ours, other = made / "ours", made / "same-size"
    assert "mixes tokenizers" in errors(f"{PROXY} {data(ours, other)}")
    assert "is another tokenizer" in errors(f"{PROXY} {data(ours)} --tokenizer_model {other}")
    line = f"{LLAMA} {HERE} --hf-model {ours} --pretrained_checkpoint"
    assert errors(f"{line} {ours} {data(ours, ours)}") == ""
    assert f"were trained with {ours}" in errors(f"{line} {ours} {data(other)}")
    with pytest.raises(ConfigError, match=f"were trained with {ours}"):
        train(resolved(f"{line} {ours} {data(other)}"), tmp_path / "run")
    (tmp_path / "config.json").write_text('{"vocab_size": 128256}')
    assert "have a vocabulary of 128,256" in errors(f"{PROXY} --pretrained_checkpoint {tmp_path} {data(ours)}")


def test_a_record_that_is_stale_is_ignored_and_one_that_is_damaged_is_named(made, tmp_path):
    folder = shutil.copytree(made / "small", tmp_path / "copy")
    line, record = f"{PROXY} {data(folder)}", folder / "tokens.meta.json"
    fields = json.loads(record.read_text())
    indexed.counting(folder / "tokens", 0, 500)
    assert resolved(line).config.model.vocab_size == resolved(LLAMA).config.model.vocab_size
    for text, words in (
        ("{", "is damaged"),
        (json.dumps(fields | {"size": "many"}), "is damaged"),
        (json.dumps(fields | {"format_version": 2}), "Upgrade"),
    ):
        record.write_text(text)
        assert any(words in error.message for error in check(resolved(line), running=True).errors)
