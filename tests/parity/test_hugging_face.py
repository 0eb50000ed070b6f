"""Exported and imported weights, held to Transformers: its loader, its own saved files, and its logits."""

import json
import pydoc_data.topics
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from megatron.core.transformer.moe.experts import TEGroupedMLP
from safetensors.torch import load_file, save_file
from support import tiny
from support import transformers_runs as runs
from support.command_lines import resolved
from support.kernels import assert_close
from support.runs import on_ranks, trainer
from support.transformers_models import transformers_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from perf_recipes.data import hub
from perf_recipes.errors import ConfigError
from perf_recipes.runtime.hugging_face import export, load_pretrained
from perf_recipes.runtime.hugging_face.links import links, published_name
from perf_recipes.runtime.hugging_face.tensor_files import TensorFiles
from perf_recipes.runtime.ranks import Ranks

TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PP = {"pipeline_model_parallel_size": 2}
VP = {**PP, "virtual_pipeline_model_parallel_size": 2, "overlap_p2p_comm": True, "batch_p2p_comm": False}
EP = {"expert_model_parallel_size": 2}
FSDP = {"fsdp": True}


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def tensors(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize("name", runs.MODELS)
def test_an_export_gives_the_same_logits(name, tmp_path):
    cfg = runs.config(name, vocab_size=250, seq_length=64)  # padded to 256
    if cfg.model.moe_num_hash_layers:  # with a pooled key in every kind of layer
        cfg.model.update(hash_moe_vocab_size=250, seq_length=144)
    tokens, logits = runs.train_and_save(cfg, tmp_path / "run")
    result = export(tmp_path / "run", tmp_path / "model", shard_bytes=50_000)
    model = loaded(tmp_path / "model")
    assert_close(logits[..., :250], model(tokens).logits, 1e-4, "logits")
    assert "model.safetensors.index.json" in result.files
    assert any("multi-token" in note for note in result.notes) == bool(cfg.model.mtp_num_layers)


def published(cfg, folder):
    """A model that Transformers made and saved, random throughout."""
    torch.manual_seed(0)
    model = transformers_model(cfg, attn_implementation="eager", experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), cfg.model.num_moe_experts).topk(tensor.shape[1]).indices)
        else:
            tensor.copy_(0.08 * torch.randn(tensor.shape) + ("norm" in name))
    model.save_pretrained(folder, max_shard_size="100KB")
    cfg.checkpoint.pretrained_checkpoint = str(folder)
    return model


def first_loss(model, cfg):
    with trainer(cfg) as started:
        tokens, labels, _ = runs.batch(started)
    return F.cross_entropy(model(tokens).logits.mT, labels).item()


@pytest.mark.sweep(
    but=["tied llama-layout0", "deepseek-layout1", "nemotron 3-layout3", "qwen3-next", "gpt-oss-layout9"]
)
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("tied llama", VP),
        ("deepseek", TP | {"expert_tensor_parallel_size": 2}),
        ("deepseek", PP | {"pipeline_model_parallel_layout": "Ettt|tmL"}),
        ("nemotron 3", TP | EP),
        ("nemotron-h", PP | {"hybrid_layer_pattern": "M-|*-"}),
        ("qwen3", EP),
        ("qwen3-next", TP | EP),
        ("qwen2", TP),
        ("mixtral", EP),
        ("gpt-oss", TP | EP),
        ("nemotron 3", FSDP),
        *(pytest.param(name, FSDP, marks=pytest.mark.sweep) for name in ("tied llama", "deepseek", "gpt-oss")),
        pytest.param("qwen3", FSDP | EP, marks=pytest.mark.sweep),
    ],
)
def test_two_ranks_import_to_the_same_loss_and_export_the_same_files(name, layout, tmp_path):
    whole, split = runs.config(name), runs.config(name, **{key: layout[key] for key in layout.keys() - FSDP})
    if "fsdp" in layout:
        tiny.with_fsdp(split)
    model = published(whole, tmp_path / "theirs")
    split.checkpoint.pretrained_checkpoint = whole.checkpoint.pretrained_checkpoint
    loss, lines = on_ranks(2, runs.import_and_save, split, tmp_path / "run")[-1]
    assert loss == pytest.approx(first_loss(model, whole), rel=1e-5)
    assert any("multi-token" in line for line in lines) == bool(whole.model.mtp_num_layers)

    export(tmp_path / "run", tmp_path / "ours")
    torch.testing.assert_close(tensors(tmp_path / "ours"), tensors(tmp_path / "theirs"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "layout", [EP, pytest.param(PP | {"hybrid_layer_pattern": "WEC|EHE"}, marks=pytest.mark.sweep)]
)
def test_deepseek_v4_imports_to_the_same_loss_and_exports_the_same_weights(layout, tmp_path):
    """Transformers saves it under other names than the published ones, which an export has."""
    whole, split = runs.config("deepseek-v4"), runs.config("deepseek-v4", **layout)
    model = published(whole, tmp_path / "theirs")
    split.checkpoint.pretrained_checkpoint = whole.checkpoint.pretrained_checkpoint
    loss, _ = on_ranks(2, runs.import_and_save, split, tmp_path / "run")[-1]
    assert loss == pytest.approx(first_loss(model, whole), rel=1e-5)
    export(tmp_path / "run", tmp_path / "ours")
    torch.testing.assert_close(
        loaded(tmp_path / "ours").state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False
    )


def test_deepseek_v4s_fp8_and_fp4_are_dequantized_as_transformers_does(tmp_path):
    stored, block = {}, 8
    for name, shape, dtype, scales in (
        ("layers.0.attn.wq_a", (16, 24), torch.float8_e4m3fn, (2, 3)),
        ("layers.0.ffn.experts.0.w1", (16, 32), torch.int8, (16, 2)),
    ):
        stored[f"{name}.weight"] = torch.randint(-128, 128, shape).to(dtype)
        stored[f"{name}.scale"] = (2.0 ** torch.randint(-9, -3, scales)).to(torch.float8_e8m0fnu)
    save_file(stored, tmp_path / "model.safetensors")
    files = TensorFiles(tmp_path, {"weight_block_size": [block] * 2}, partial(published_name, tiny.deepseek_v4()))
    assert len(files.shapes) == 2
    for name, shape in files.shapes.items():
        expected = Fp8Dequantize(None)._dequantize_one(
            stored[name], stored[name.replace("weight", "scale")], torch.float32
        )
        assert shape == expected.shape
        torch.testing.assert_close(files.rows(name, 3, 13), expected[3:13], rtol=0, atol=0)


def requantized(cfg, tmp_path, quantize, settings):
    """The weights after an import and an export, and what `quantize` says that they should be."""
    folder = tmp_path / "theirs"
    published(cfg, folder)
    expected, stored = tensors(folder), {}
    for name, tensor in expected.items():
        files, expected[name] = quantize(name, tensor) or ({name: tensor}, tensor)
        stored |= files
    assert stored.keys() != expected.keys()
    save_file(stored, folder / "model.safetensors")
    document = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(document))
    runs.import_and_save(Ranks(), cfg, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "ours")
    return tensors(tmp_path / "ours"), expected


def test_block_scaled_fp8_is_dequantized(tmp_path):
    def quantize(name, tensor):
        if "proj" in name:
            rows, columns = tensor.shape
            codes, scales = (tensor * 100).to(torch.float8_e4m3fn), torch.rand(-(-rows // 5), -(-columns // 12)) / 100
            spread = torch.kron(scales, torch.ones(5, 12))[:rows, :columns]
            return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread

    settings = {"quant_method": "fp8", "weight_block_size": [5, 12]}
    torch.testing.assert_close(*requantized(runs.config("deepseek"), tmp_path, quantize, settings), rtol=0, atol=0)


def test_mxfp4_is_dequantized_as_transformers_does(tmp_path):
    def quantize(name, tensor):
        if name.endswith("_proj"):
            experts, inputs, outputs = tensor.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    settings = {"quant_method": "mxfp4"}
    torch.testing.assert_close(*requantized(runs.config("gpt-oss"), tmp_path, quantize, settings), rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "width"), [(1, 16), (2, 16), (1, 12), (2, 24)])
def test_interleaved_experts_have_the_gate_that_megatron_core_computes_with(ranks, width):
    changes = {"moe_mlp_glu_interleave_size": 4, "expert_tensor_parallel_size": ranks, "moe_ffn_hidden_size": width}
    by_name = links(runs.config("qwen3", **changes))
    # A checkpoint has every rank's first half, then every rank's second half.
    held = torch.arange(2 * width).view(2, ranks, -1).transpose(0, 1).flatten(1)
    for kind, rows in zip(("gate", "up"), TEGroupedMLP._remove_glu_interleaving(held, 4).chunk(2, -1), strict=True):
        assert by_name[f"model.layers.0.mlp.experts.0.{kind}_proj.weight"][0].rows == rows.flatten().tolist()


def test_smollm2_has_the_loss_that_transformers_gives_it():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        folder = hub.fetch(name, ["config.json", "model.safetensors", "tokenizer*"])
    except ConfigError as error:
        pytest.skip(f"{name}: {error}")
    cfg = resolved(
        f"llama3_8b_pretrain_8gpu_h100_bf16 --hf-model {name} --pretrained_checkpoint {name} --backend portable "
        "-ng 1 -tp 1 -pp 1 -cp 1 -mb 1 -gb 1 -sl 128 mixed_precision.bf16=false"
    ).config
    text = pydoc_data.topics.topics["objects"]
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :129]
    with trainer(cfg) as started, torch.no_grad():
        load_pretrained(cfg, started.model)
        ours = started.model[0].module(ids[:, :-1], torch.arange(128)[None], None, labels=ids[:, 1:]).mean().item()
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = reference(ids, labels=ids).loss.item()
    print(ours, theirs)
    assert theirs < 4  # it reads English; chance is 10.8
    assert ours == pytest.approx(theirs, abs=1e-3)
