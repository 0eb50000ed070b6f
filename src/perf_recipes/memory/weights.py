"""The weight matrices of each kind of layer, as one rank holds them."""

from typing import NamedTuple

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.layers import mamba_heads


class Matrix(NamedTuple):
    """One linear layer's weight, or that of each local expert."""

    module: str
    outputs: float
    inputs: float
    ranks: int = 1
    """Among how many ranks the whole is split."""
    copies: float = 1

    @property
    def size(self) -> float:
        """Its parameters on this rank."""
        return self.outputs * self.inputs * self.copies


def matrices(cfg: ConfigContainer, kind: str) -> list[Matrix]:
    """Those of a layer, by its symbol. Norms, biases, routers and convolutions are not among them."""
    model, split = cfg.model, cfg.model.tensor_model_parallel_size
    hidden = model.hidden_size
    if kind == "M":
        inner, projected = mamba_widths(cfg)
        return [Matrix("mixer.in_proj", projected, hidden, split), Matrix("mixer.out_proj", hidden, inner, split)]
    if kind == "-":
        return _mlp(cfg, "mlp", hidden, model.ffn_hidden_size, split)
    if kind == "*":
        return _attention(cfg)
    if kind != "E":
        return []
    outer, inner = model.moe_latent_size or hidden, model.moe_ffn_hidden_size or model.ffn_hidden_size
    local = (model.num_moe_experts or 0) / model.expert_model_parallel_size
    found = _mlp(cfg, "mlp.experts", outer, inner, expert_tensor_parallel_size(cfg), local)
    if model.moe_shared_expert_intermediate_size:
        found += _mlp(cfg, "mlp.shared_experts", hidden, model.moe_shared_expert_intermediate_size, split)
    if model.moe_latent_size:
        found += [Matrix("mlp.fc1_latent_proj", outer, hidden), Matrix("mlp.fc2_latent_proj", hidden, outer)]
    return found


def mamba_widths(cfg: ConfigContainer) -> tuple[float, float]:
    """On one rank, the width of a Mamba layer's scan and that of its first projection: z, x, B, C and dt."""
    model, heads = cfg.model, mamba_heads(cfg)
    inner = heads * model.mamba_head_dim
    projected = 2 * inner + 2 * model.mamba_num_groups * model.mamba_state_dim + heads
    return inner / model.tensor_model_parallel_size, projected / model.tensor_model_parallel_size


def _mlp(cfg: ConfigContainer, path: str, outer: int, inner: int, split: int, copies: float = 1) -> list[Matrix]:
    widened = inner * (2 if cfg.model.gated_linear_unit else 1)
    return [
        Matrix(f"{path}.linear_fc1", widened / split, outer, split, copies),
        Matrix(f"{path}.linear_fc2", outer, inner / split, split, copies),
    ]


def _attention(cfg: ConfigContainer) -> list[Matrix]:
    model, split = cfg.model, cfg.model.tensor_model_parallel_size
    hidden, heads = model.hidden_size, model.num_attention_heads / split
    if not model.multi_latent_attention:
        all_heads = heads + 2 * model.num_query_groups / split
        return [
            Matrix("self_attention.linear_qkv", all_heads * model.kv_channels, hidden, split),
            Matrix("self_attention.linear_proj", hidden, heads * model.kv_channels, split),
        ]
    queries, rank = heads * (model.qk_head_dim + model.qk_pos_emb_head_dim), model.q_lora_rank
    keys_and_values = heads * (model.qk_head_dim + model.v_head_dim)
    return [
        Matrix("self_attention.linear_q_down_proj", rank or 0, hidden),
        Matrix("self_attention.linear_q_up_proj", queries, rank or hidden, split),
        Matrix("self_attention.linear_kv_down_proj", model.kv_lora_rank + model.qk_pos_emb_head_dim, hidden),
        Matrix("self_attention.linear_kv_up_proj", keys_and_values, model.kv_lora_rank, split),
        Matrix("self_attention.linear_proj", hidden, heads * model.v_head_dim, split),
    ]
