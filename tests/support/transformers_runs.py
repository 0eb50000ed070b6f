"""Small models on their way to and from Hugging Face's format. Forked ranks import this, so it has no Transformers."""

from unittest import mock

import torch
from megatron.core.utils import unwrap_model

from perf_recipes.runtime.checkpoints.saver import Saver
from perf_recipes.runtime.hugging_face import load_pretrained
from support import tiny
from support.runs import trainer
from support.same_weights import set_weights

# Transformers scores a group of experts by its best two. The head sizes give YaRN frequencies of every kind.
_DEEPSEEK = {"num_moe_experts": 16, "moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk": 4}
MODELS = {
    "llama": (tiny.llama, {}),
    "tied llama": (tiny.llama, {"share_embeddings_and_output_weights": True}),
    "llama 3.1": (tiny.llama, {"rope_scaling": True, "rope_scaling_factor": 8.0, "kv_channels": 32}),
    "dense qwen3": (tiny.llama, {"qk_layernorm": True}),
    "deepseek": (tiny.deepseek, _DEEPSEEK | {"qk_pos_emb_head_dim": 16}),
    "kimi": (tiny.kimi, {"qk_pos_emb_head_dim": 16}),
    "deepseek-v4": (tiny.deepseek_v4, {}),
    "nemotron-h": (tiny.hybrid, {"hybrid_layer_pattern": "M-*-", "num_moe_experts": None, "mtp_num_layers": 0}),
    "nemotron 3": (tiny.hybrid, {}),
    "qwen3": (tiny.qwen, {}),
    "qwen3-next": (tiny.qwen_next, {"kv_channels": 16}),
    "qwen2": (tiny.llama, {"add_qkv_bias": True, "window_size": [7, 0], "window_attn_skip_freq": [0, 0, 1, 1]}),
    "mistral": (tiny.llama, {"window_size": [7, 0]}),
    "mixtral": (tiny.qwen, {"qk_layernorm": False}),
    "gpt-oss": (tiny.gpt_oss, {"kv_channels": 64, "moe_ffn_hidden_size": 64}),
    "gpt-oss without yarn": (tiny.gpt_oss, {"position_embedding_type": "rope"}),
}


def config(name, **changes):
    family, settings = MODELS[name]
    cfg = family()
    cfg.model.update(**settings | changes)
    if not cfg.model.num_moe_experts:
        cfg.model.update(moe_ffn_hidden_size=None, moe_latent_size=None, moe_router_enable_expert_bias=False)
        cfg.model.update(moe_router_num_groups=None, moe_router_group_topk=None)
    cfg.checkpoint.async_save = False
    return cfg


def batch(started):
    microbatches = started.data.load(1)
    return [torch.cat([each[key] for each in microbatches]) for key in ("tokens", "labels", "position_ids")]


def save(started, folder):
    Saver(started, folder, mock.Mock(folder=folder.parent, run_id="test")).save()


def train_and_save(cfg, folder):
    """Save after one step from random weights. The result is some tokens and their logits."""
    with trainer(cfg) as started:
        set_weights(started)
        started.step()
        save(started, folder)
        tokens, _, positions = batch(started)
        model = unwrap_model(started.model[0])
        model.mtp_process, model.config.mtp_num_layers = False, None
        with torch.no_grad(), started.gather.completed():
            return tokens, model(tokens, positions, None)


def import_and_save(ranks, cfg, folder):
    """Import, take a step that changes nothing, and save. The result is its loss and the lines for the log."""
    cfg.optimizer.update(lr=0.0, min_lr=0.0)
    cfg.set("model.moe_router_bias_update_rate", 0.0)
    with trainer(cfg, ranks=ranks) as started:
        lines = load_pretrained(cfg, started.model)
        if not cfg.ddp.use_megatron_fsdp:
            started.optimizer.reload_model_params()
        loss = started.step().loss
        save(started, folder)
        return loss, lines


def import_in_rehearsal(cfg, backend, ledger):
    """The parameters of a rehearsed model, and those that an import wrote to."""
    from perf_recipes.runtime.trainer import training

    with training(cfg, backend) as started:
        parameters = dict(started.model[0].named_parameters())
        before = {name: parameter._version for name, parameter in parameters.items()}
        load_pretrained(cfg, started.model)
        return [*parameters], [name for name, parameter in parameters.items() if parameter._version > before[name]]
