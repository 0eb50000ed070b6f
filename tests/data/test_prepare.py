"""`data prepare`, read back by Megatron-Core and compared with the tokenizer called one text at a time."""

import errno
import gzip
import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset
from support import indexed
from support.commands import run
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from perf_recipes import ConfigError
from perf_recipes.data import index_file, preparation, prepare, writer

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
TEXTS = ["The first one.", "Ein zweites, schöneres\u2028Stück 😀", '  "third" ']
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
EOD = 1


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("tokenizer"), Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator(TEXTS, trainer)
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    return str(folder)


def load(tokenizer):
    return Tokenizer.from_file(f"{tokenizer}/tokenizer.json")


def encoded(tokenizer, texts):
    return [[*load(tokenizer).encode(text).ids, EOD] for text in texts]


def prepared(folder, tokenizer, raw, name="in.jsonl", **options):
    (folder / name).write_bytes(raw)
    dataset = IndexedDataset(prepare([folder / name], folder / "out", tokenizer, **options).prefix)
    return [dataset[number].tolist() for number in range(len(dataset))]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=30))
def test_the_files_are_those_of_megatrons_writer_byte_for_byte(tmp_path_factory, tokenizer, texts):
    folder = tmp_path_factory.mktemp("out")
    with pytest.MonkeyPatch.context() as patch:  # so that there are many batches and chunks
        patch.setattr(preparation, "_BATCH_CHARACTERS_PER_CORE", 70)
        patch.setattr(index_file, "_CHUNK", 4)
        prepared(folder, tokenizer, "\n".join(json.dumps({"text": text}) for text in texts).encode())
    indexed.write(folder / "theirs", encoded(tokenizer, texts))
    for ending in (".bin", ".idx"):
        assert (folder / f"out{ending}").read_bytes() == (folder / f"theirs{ending}").read_bytes()


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("a.jsonl", ("\n" + JSONL.replace("\n", "\r\n \r\n") + '{"text": " "}').encode("utf-8-sig")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("shard", JSONL.replace('{"', '{ "').encode()),
        ("a.json.gz", gzip.compress(JSONL.encode()[:50]) + gzip.compress(JSONL.encode()[50:])),
        ("part-00000", zstd.compress(JSONL.encode()[:50]) + zstd.compress(JSONL.encode()[50:])),
        ("a.txt", "\r\n\r\n".join(TEXTS).encode("utf-8-sig")),
    ],
    ids=["windows", "utf-16", "no suffix", "gzip", "zstd", "text"],
)
def test_every_form_gives_the_same_documents(tmp_path, tokenizer, name, raw):
    assert prepared(tmp_path, tokenizer, raw, name) == encoded(tokenizer, TEXTS)


@pytest.mark.parametrize(
    ("options", "raw", "texts"),
    [
        ({"document": "paragraph"}, b"a\r\nb\n \n\nc\n", ["a\nb", "c"]),
        ({"document": "file"}, b"\na\n\nb\n", ["\na\n\nb\n"]),
        ({"text_key": "body"}, b'{"text": "a", "body": "b"}', ["b"]),
        ({"format": "text"}, b'{"text": "a"}', ['{"text": "a"}']),
    ],
)
def test_options(tmp_path, tokenizer, options, raw, texts):
    assert prepared(tmp_path, tokenizer, raw, "in.txt", **options) == encoded(tokenizer, texts)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b'{"text": "cut', "line 5: the line is not JSON"),
        (
            b'{"body": "a"}',
            r"line 5: the record has no key 'text' \(it has 'body'\). Select the text field with --text-key",
        ),
        (b'{"text": null}', "line 5: 'text' is null, not a string"),
        (b'["a"]', "line 5: the line is not a JSON object"),
        (b'{"text": "caf\xe9"}', "line 5: the line is not UTF-8"),
        (b'{"text": "\\ud83d"}', "line 5: 'text' contains an unpaired Unicode surrogate"),
    ],
)
def test_a_bad_record_is_named_and_the_old_output_stays(tmp_path, tokenizer, raw, message):
    prepared(tmp_path, tokenizer, b'{"text": "old"}')
    before = {path: path.read_bytes() for path in tmp_path.glob("out*")}
    with pytest.raises(ConfigError, match=f"in.jsonl, {message}"):
        prepared(tmp_path, tokenizer, JSONL.encode() + b"\n" + raw, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("out*")} == before


@pytest.mark.parametrize("codec", [gzip, zstd], ids=["gzip", "zstd"])
def test_an_archive_that_is_cut_short_or_garbled_is_refused(tmp_path, tokenizer, codec):
    whole = codec.compress(JSONL.encode())
    for raw in (whole[:-3], whole[:4] + b"\xff" * 50):
        with pytest.raises(ConfigError, match=r"in\.jsonl, line \d: the file cannot be read"):
            prepared(tmp_path, tokenizer, raw)


def test_nothing_is_replaced_unasked_or_left_half_written(tmp_path, tokenizer, monkeypatch):
    with pytest.raises(ConfigError, match="There is no text"):
        prepared(tmp_path, tokenizer, b"\n")
    with pytest.raises(ConfigError, match="Another process is writing"), writer.writing(f"{tmp_path}/out", "H"):
        prepared(tmp_path, tokenizer, JSONL.encode())

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="No space left"):
        patch.setattr(os, "fsync", full)
        prepared(tmp_path, tokenizer, JSONL.encode())
    assert list(tmp_path.glob("out*")) == []
    prepared(tmp_path, tokenizer, JSONL.encode())
    with pytest.raises(ConfigError, match="add --overwrite"):
        prepared(tmp_path, tokenizer, JSONL.encode())


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_a_template_is_kept_but_truncation_and_padding_are_not(tmp_path, tokenizer, template):
    changed, path = load(tokenizer), tmp_path / "mine.json"
    changed.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", EOD)])
    changed.enable_truncation(3)
    changed.enable_padding(length=99)
    changed.save(str(path))
    with pytest.raises(ConfigError, match=r"Set --eod-token\. Its special tokens include <s> </s>"):
        prepared(tmp_path, str(path), JSONL.encode())
    expected = [[0, *ids] for ids in encoded(tokenizer, TEXTS)]
    assert prepared(tmp_path, str(path), JSONL.encode(), eod_token="</s>") == expected


def test_a_large_vocabulary_takes_wider_ids(tmp_path):
    Tokenizer(models.WordLevel({"end": 0, "big": 2**16}, "end")).save(str(tmp_path / "tokenizer.json"))
    assert prepared(tmp_path, str(tmp_path), b"big", "a.txt", eod_token="end") == [[2**16, 0]]
    assert IndexedDataset(f"{tmp_path}/out").index.dtype == np.int32


def test_the_command_needs_no_torch_or_numpy(tmp_path, tokenizer):
    Path(tmp_path / "year=2024.jsonl").write_text(JSONL, encoding="utf-8")
    code = "import sys; sys.modules.update(torch=None, numpy=None); from perf_recipes.cli import main; sys.exit(main())"
    words = ["data", "prepare", "year=2024.jsonl", "--tokenizer", tokenizer, "--out", "new/out", "--json"]
    result = run(sys.executable, "-c", code, *words, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == {
        "prefix": "new/out",
        "documents": 3,
        "tokens": sum(map(len, encoded(tokenizer, TEXTS))),
        "blank": 0,
        "vocab_size": load(tokenizer).get_vocab_size(),
        "eod_id": EOD,
    }


def test_a_line_of_32_mib_is_refused(tmp_path, tokenizer):
    with pytest.raises(ConfigError, match="Split it into shorter documents"):
        prepared(tmp_path, tokenizer, b"word " * ((32 << 20) // 5), "a.txt")
