"""Document masks: against Megatron-Core's dataset, and against each document run by itself."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from support import indexed, same_weights, tiny
from support.command_lines import DEEPSEEK, LLAMA, resolved
from support.runs import on_ranks, trainer
from support.user_code import mean_loss_step, on_rank, run, samples

from perf_recipes.checks import check
from perf_recipes.errors import ConfigError
from perf_recipes.runtime import forward_step
from perf_recipes.runtime.documents import DocumentMasks, end_of_document

EOD = 7
MASKED = "dataset.reset_attention_mask=true"
COMBINED = "comm_overlap.overlap_moe_expert_parallel_comm"


def masked(cfg, attention=True, loss=False):
    cfg.dataset.update(reset_attention_mask=attention, reset_position_ids=attention, eod_mask_loss=loss)
    cfg.tokenizer.eod_id = EOD
    return cfg


def documents(count):
    """Samples with documents of one token and up. The first has none that ends, and the last ends at its last input."""
    rows = samples(count)
    rows[np.random.default_rng(1).random(rows.shape) < 0.15] = EOD
    rows[0], rows[1, 8:10], rows[-1, -2] = np.arange(20, 37), EOD, EOD
    return rows


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([EOD, 1, 2]), min_size=64, max_size=64), st.booleans(), st.booleans())
def test_the_masks_are_those_of_megatrons_dataset(ids, positions, loss):
    cfg, tokens = masked(tiny.llama(), loss=loss), np.reshape(ids, (2, 2, 16))
    cfg.dataset.reset_position_ids = positions
    masks = DocumentMasks(cfg)
    *ours, numbers = masks.per_token(tokens)
    for index, packed in enumerate(masks.packed(numbers, torch.from_numpy(numbers))):
        rows = [
            _get_ltor_masks_and_position_ids(torch.tensor(r), EOD, positions, True, loss, True) for r in tokens[index]
        ]
        hidden, counted, places = zip(*rows, strict=True)
        assert np.array_equal([ours[0][index], ours[1][index]], [torch.stack(places), torch.stack(counted)])
        visible = torch.block_diag(*(torch.ones(n, n).tril() for n in packed.cu_seqlens_q.diff().tolist()))
        assert torch.equal(visible.bool(), torch.block_diag(*(~one[0] for one in hidden)))
        assert torch.equal(visible.bool(), (packed.seq_idx == packed.seq_idx.T).tril())


def apart(row):
    ends = [0, *(np.flatnonzero(row[:-2] == EOD) + 1), len(row) - 1]
    return [torch.from_numpy(row[None, start : end + 1]) for start, end in itertools.pairwise(ends)]


def outputs(model, tokens, **more):
    """The logits, and the hidden states of each MTP depth."""
    seen, inner = [], model.module
    hook = inner.mtp.register_forward_hook(lambda *call: seen.append(call[2])) if inner.mtp_process else None
    logits = model(tokens, torch.arange(tokens.shape[1])[None], None, **more)[0]
    if hook is None:
        return logits
    hook.remove()
    return torch.cat([logits, *seen[0][:, 0].split(tokens.shape[1])], 1)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name != "deepseek-v4"])  # which refuses masks
def test_a_packed_sequence_gives_what_its_documents_give_apart(family):
    cfg, rows = masked(tiny.FAMILIES[family]()), documents(2)
    cfg.model.mtp_loss_scaling_factor = 0.0  # each call would attach the gradient of its own mean MTP loss
    with trainer(cfg) as started:
        same_weights.set_weights(started)
        started.data._samples, (model,) = list(rows) * 8, started.model
        batch, weights = started.data.load(1)[0], torch.randn(32, 1, generator=torch.Generator().manual_seed(0))
        model.eval()
        packed = outputs(model, batch["tokens"], packed_seq_params=batch["packed_seq_params"])
        alone = torch.cat([outputs(model, document[:, :-1]) for row in rows for document in apart(row)])
        torch.testing.assert_close(packed, alone, atol=2e-5, rtol=1e-4)
        assert not torch.allclose(outputs(model, batch["tokens"]), alone, atol=1e-3)
        embedding = model.module.embedding.word_embeddings.weight
        gradients = [torch.autograd.grad((weights * one).sum(), embedding)[0] for one in (packed, alone)]
        torch.testing.assert_close(*gradients, atol=1e-4 * float(gradients[1].abs().max()), rtol=0)


def test_the_loss_is_the_mean_over_the_tokens_that_count(tmp_path):
    """One microbatch has none, and with two ranks it is all that one of them reads."""
    cfg, rows = masked(tiny.llama(), attention=False, loss=True), documents(4)
    rows[2:] = EOD
    cfg.model.calculate_per_token_loss = True
    cfg.train.update(train_iters=1, global_batch_size=4, eval_interval=1, eval_iters=2)
    cfg.optimizer.update(lr=0.0, min_lr=0.0)
    with trainer(cfg) as started:
        ids, model = torch.from_numpy(np.concatenate([rows, documents(4)])), started.model[0]
        per_token, counted = model(ids[:, :-1], None, None, labels=ids[:, 1:]), ids[:, :-1] != EOD
        (loss := per_token[:4][counted[:4]].mean()).backward()
        norm = torch.cat([weight.main_grad.flatten() for weight in model.parameters()]).norm()
    arguments = {"dataset": {"train": rows, "valid": ids.numpy()}}
    for records, _ in [
        (run(cfg, tmp_path / "1", **arguments), None),
        *on_ranks(2, on_rank, cfg, tmp_path / "2", [arguments] * 2),
    ]:
        assert (records[0].loss, records[0].grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    for name in "12":
        logged = (tmp_path / name / "train.log").read_text().split("lm loss value: ")[1].split()[0]
        assert float(logged) == pytest.approx(per_token[counted].mean().item(), rel=1e-5)


@pytest.mark.parametrize("per_token", [False, True])
def test_a_step_with_no_token_to_count_is_finite(tmp_path, per_token):
    cfg = masked(tiny.deepseek(), loss=True)
    cfg.model.calculate_per_token_loss = per_token
    cfg.train.update(train_iters=1, global_batch_size=2)
    (record,) = run(cfg, tmp_path, dataset=[[EOD] * 17])
    assert (record.loss, record.finite) == (0, True)


LAYOUTS = {
    "pipeline": (
        tiny.deepseek,
        {"model.pipeline_model_parallel_size": 2, "model.pipeline_model_parallel_layout": "Ett|ttmL"},
    ),
    "sequence": (tiny.qwen, {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True}),
    "sequence, hybrid": (tiny.hybrid, {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True}),
    "experts": (tiny.gpt_oss, {"model.expert_model_parallel_size": 2}),
    "recompute": (
        tiny.hybrid,
        {"model.recompute_granularity": "full", "model.recompute_method": "uniform", "model.recompute_num_layers": 1},
    ),
    "context, loss only": (tiny.llama, {"model.context_parallel_size": 2}),
}


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "pipeline")) for name in LAYOUTS]
)
def test_a_parallel_layout_trains_as_one_process_does(tmp_path, layout):
    family, settings = LAYOUTS[layout]
    cfg = masked(family(), attention="loss only" not in layout, loss=True)
    prefix = indexed.write(tmp_path / "a", [[*row[: 1 + row[0] % 12], EOD] for row in samples(80)])
    cfg.dataset.update(kind="indexed", paths=[prefix])
    cfg.model.calculate_per_token_loss, cfg.train.train_iters = True, 2
    cfg.train.micro_batch_size = 1 if layout == "sequence, hybrid" else 2
    expected = same_weights.figures(same_weights.train(None, cfg))
    cfg.target.num_gpus = 2
    for key, value in settings.items():
        cfg.set(key, value)
    found = same_weights.figures(on_ranks(2, same_weights.train, cfg)[0])
    assert found == [pytest.approx(step, rel=1e-4) for step in expected]


@pytest.mark.sweep
def test_combined_1f1b_keeps_the_masks():
    """It requires BF16, in which only the same layout is comparable."""
    cfg, found = masked(tiny.deepseek(), loss=True), []
    cfg.mixed_precision.bf16, cfg.target.num_gpus, cfg.model.expert_model_parallel_size = True, 2, 2
    cfg.model.mtp_num_layers, cfg.train.micro_batch_size = None, 1  # `check` refuses the alternatives
    cfg.dataset.mock_tokens, cfg.model.vocab_size, cfg.train.train_iters = "uniform", 8, 1
    for overlap, attention in ((True, True), (False, True), (False, False)):
        cfg.comm_overlap.overlap_moe_expert_parallel_comm = overlap
        found += same_weights.figures(on_ranks(2, same_weights.train, masked(cfg, attention, loss=True))[0])
    assert found[0] == pytest.approx(found[1], rel=1e-3)
    assert found[0] != pytest.approx(found[2], rel=1e-3)


def test_the_id_is_the_one_that_indexed_documents_end_with(tmp_path):
    cfg = masked(tiny.llama())
    cfg.tokenizer.eod_id = None
    assert end_of_document(cfg) == 255
    first, second = (indexed.write(tmp_path / str(end), [[1, 2, end], [end], [5, end]]) for end in (0, 9))
    cfg.dataset.update(kind="indexed", paths=[first])
    assert end_of_document(cfg) == 0
    for paths in ([first, second], [indexed.counting(tmp_path / "bare", 0, 5)]):
        cfg.dataset.paths = paths
        with pytest.raises(ConfigError, match=r"end with different tokens.*Set tokenizer\.eod_id"):
            end_of_document(cfg)


def test_user_code_cannot_lose_the_masks(tmp_path):
    cfg = masked(tiny.llama())
    cfg.train.train_iters = 1
    with pytest.raises(ConfigError, match="packed_seq_params"):
        run(cfg, tmp_path, forward_step=mean_loss_step)
    assert run(cfg, tmp_path, forward_step=forward_step)[0].finite
    cfg.tokenizer.eod_id = None
    with pytest.raises(ConfigError, match=r"Set tokenizer\.eod_id"):
        run(cfg, tmp_path, dataset=samples(1))


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (f"{LLAMA} {MASKED} -cp 2", "model.context_parallel_size"),
        (f"{LLAMA} {MASKED} model.cuda_graph_impl=full_iteration", "model.cuda_graph_impl"),
        (f"{LLAMA} {MASKED} model.attention_backend=unfused", "model.attention_backend"),
        (f"{DEEPSEEK} {MASKED} -tp 2 -mb 2", "train.micro_batch_size"),
        (f"{DEEPSEEK} {MASKED} {COMBINED}=true", COMBINED),
        (f"{DEEPSEEK} {MASKED} {COMBINED}=true -mb 2", "train.micro_batch_size"),
        (f"deepseek_v3_pretrain_1024gpu_h100_bf16 {MASKED}", "env_vars.NVTE_ALLOW_NONDETERMINISTIC_ALGO"),
        (f"{LLAMA} dataset.reset_position_ids=true", "dataset.reset_position_ids"),
        (f"{LLAMA} dataset.eod_mask_loss=true --dataset_paths {__file__}", "tokenizer.eod_id"),
    ],
)
def test_what_cannot_mask_is_refused_by_name(line, key):
    errors = [
        problem for problem in check(resolved(line)).errors if problem.rule in ("document-mask", "end-of-document")
    ]
    assert any(key in problem.keys and key in problem.message for problem in errors)
