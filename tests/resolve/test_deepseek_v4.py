"""What follows from a change to a DeepSeek-V4 recipe, and what is refused."""

from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.command_lines import resolved

from perf_recipes.checks import check
from perf_recipes.runtime.data import StepData

FLASH, PRO = "deepseek_v4_flash_pretrain_128gpu_gb200_fp8mx", "deepseek_v4_pro_pretrain_256gpu_gb300_fp8mx"


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("-tp 2", "model.tensor_model_parallel_size"),
        ("--use_megatron_fsdp true", "ddp.use_megatron_fsdp"),
        ("dataset.reset_attention_mask=true", "dataset.reset_attention_mask"),
        ("--backend portable -cp 2", "model.context_parallel_size"),
        ("model.csa_compress_ratios=[4]", "model.csa_compress_ratios"),
        ("--cuda_graph_impl transformer_engine --cuda_graph_scope attn", "model.cuda_graph_impl"),
        ("-pp 32 -ep 4", "model.moe_num_hash_layers"),
        ("-sl 96", "model.seq_length"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(change, key):
    assert any(key in error.keys for error in check(resolved(f"{FLASH} {change}"), ask_megatron=False).errors)


@pytest.mark.parametrize("recipe", [FLASH, PRO])
@pytest.mark.parametrize("proxy", ["local --nproc 2", "8"])
def test_a_proxy_has_each_kind_of_layer_in_whole_pairs(recipe, proxy):
    resolution = resolved(f"{recipe} --proxy {proxy}")
    ours, whole = (cfg.model.hybrid_layer_pattern.replace("|", "") for cfg in (resolution.config, resolution.original))
    assert check(resolution, ask_megatron=False).errors == []
    assert set(ours) == set(whole) and ours[1::2] == "E" * len(ours[::2])
    assert resolution.config.model.moe_num_hash_layers


def test_packed_rows_come_and_go_with_context_parallelism():
    split, whole = resolved(f"{FLASH} -cp 4"), resolved(f"{PRO} -cp 1 -sl 4096")
    assert check(split, ask_megatron=False).ok and check(whole, ask_megatron=False).ok
    assert (split.config.get("model.max_seqlen_per_dp_cp_rank"), split.config.get("model.attention_cp_layout")) == (
        1024,
        "contiguous",
    )
    assert whole.config.get("model.sequence_packing_scheduler") is None


def test_context_parallel_ranks_hold_a_sample_end_to_end():
    def batch(rank, ranks):
        cfg = tiny.deepseek_v4()
        cfg.model.update(context_parallel_size=ranks, cuda_graph_thd_max_packed_sequences=3)
        cfg.train.micro_batch_size = 1
        alone, shared = (
            SimpleNamespace(rank=lambda at=at: at, size=lambda of=of: of) for at, of in ((0, 1), (rank, ranks))
        )
        return StepData(cfg, SimpleNamespace(dp_gtp_remat=alone, cp=shared), torch.device("cpu")).load(1)[0]

    whole, parts = batch(0, 1), [batch(rank, 3) for rank in range(3)]
    for name in ("tokens", "labels", "position_ids"):
        assert torch.equal(torch.cat([part[name] for part in parts], 1), whole[name])
    assert parts[1]["packed_seq_params"].cu_seqlens_q.tolist() == [0, 144, 144, 144]
