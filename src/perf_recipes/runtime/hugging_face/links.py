"""Where each row of a checkpoint's weights stands in the published Hugging Face files. Both directions use it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.hf_architectures import is_mixtral
from perf_recipes.config.layers import COMPRESSION, decoder_symbols, has_compressed_attention, mamba_heads
from perf_recipes.config.model import ModelConfig


@dataclass(frozen=True, slots=True)
class Weight:
    """One matrix or vector of the whole model. Within a layer, `key` is Megatron-Core's key after the layer's part."""

    key: str
    layer: int | None = None
    expert: int | None = None


@dataclass(frozen=True, slots=True)
class Link:
    """The `rows` of our weight are, in that order, the rows of their tensor `name` from row `at` on.

    Attributes:
        stacked: Their tensor has every expert along its first axis, each transposed.
        plus: Their values are ours plus this.
    """

    weight: Weight
    name: str
    rows: Sequence[int]
    at: int = 0
    stacked: bool = False
    plus: float = 0


type _Links = Iterator[Link]

_V4_NAMES = {
    "embed_tokens.": "embed.",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
    ".scorer.": ".",
    ".scale": ".weight_scale_inv",
}


def links(cfg: ConfigContainer) -> dict[str, list[Link]]:
    """The links of each of their tensors, in order. Multi-token prediction and padding have none."""
    by_name: dict[str, list[Link]] = {}
    for link in _deepseek_v4(cfg) if has_compressed_attention(cfg) else _model(cfg):
        by_name.setdefault(link.name, []).append(link)
    return by_name


def _model(cfg: ConfigContainer) -> _Links:
    model, symbols = cfg.model, decoder_symbols(cfg)
    vocabulary, hidden = range(model.vocab_size), range(model.hidden_size)
    hybrid = model.hybrid_layer_pattern is not None
    embedding = "backbone.embeddings.weight" if hybrid else "model.embed_tokens.weight"
    yield Link(Weight("embedding.word_embeddings.weight"), embedding, vocabulary)
    for index, symbol in enumerate(symbols):
        if hybrid:
            block = _Block(cfg, index, f"backbone.layers.{index}.", "norm", "mixer")
        else:
            norm = "post_attention_layernorm" if index % 2 else "input_layernorm"
            body = {"*": "self_attn", "G": "linear_attn"}.get(symbol, "block_sparse_moe" if is_mixtral(cfg) else "mlp")
            block = _Block(cfg, index // 2, f"model.layers.{index // 2}.", norm, body)
        attention = block.latent_attention if model.multi_latent_attention else block.attention
        kinds: dict[str, Callable[[], _Links]] = {
            "*": attention,
            "-": block.dense,
            "E": block.moe,
            "M": block.mamba,
            "G": block.delta_net,
        }
        yield from kinds[symbol]()
    if hybrid:
        yield Link(Weight("decoder.final_norm.weight"), "backbone.norm_f.weight", hidden)
    else:
        yield Link(Weight("decoder.final_layernorm.weight"), "model.norm.weight", hidden)
    if not model.share_embeddings_and_output_weights:
        yield Link(Weight("output_layer.weight"), "lm_head.weight", vocabulary)


def _deepseek_v4(cfg: ConfigContainer) -> _Links:
    """Under the names of DeepSeek's own files, which Transformers reads too."""
    model, streams = cfg.model, cfg.model.mhc_num_residual_streams
    ends = [
        ("embedding.word_embeddings.weight", "embed.weight", model.vocab_size),
        ("decoder.final_norm.weight", "norm.weight", model.hidden_size),
        *(
            (f"decoder.hc_head_{name}", f"hc_head_{name}", rows)
            for name, rows in (("fn", streams), ("base", streams), ("scale", 1))
        ),
        *(
            []
            if model.share_embeddings_and_output_weights
            else [("output_layer.weight", "head.weight", model.vocab_size)]
        ),
    ]
    yield from (Link(Weight(key), name, range(rows)) for key, name, rows in ends)
    for index, symbol in enumerate(decoder_symbols(cfg)):
        prefix, body = f"layers.{index // 2}.", "ffn" if symbol == "E" else "attn"
        block = _Block(cfg, index, prefix, f"{body}_norm", body)
        yield from block.moe(index // 2 < model.moe_num_hash_layers) if symbol == "E" else block.compressed(symbol)
        for key, name in (("mapping_proj.weight", "fn"), ("bias", "base")):
            yield Link(
                Weight(f"hyper_connection.{key}", index), f"{prefix}hc_{body}_{name}", range(streams * (streams + 2))
            )
        for at, kind in enumerate(("pre", "post", "res")):
            yield Link(Weight(f"hyper_connection.alpha_{kind}", index), f"{prefix}hc_{body}_scale", range(1), at)


def published_name(cfg: ConfigContainer, name: str) -> str:
    """The name in `links` of a stored tensor. Transformers saves some of DeepSeek-V4's under names of its own."""
    if not has_compressed_attention(cfg):
        return name
    name = name.removeprefix("model.")
    for theirs, published in _V4_NAMES.items():
        name = name.replace(theirs, published)
    return name


class _Block:
    """A norm and what follows it: a hybrid model's layer, or half of a transformer's."""

    def __init__(self, cfg: ConfigContainer, layer: int, prefix: str, norm: str, body: str) -> None:
        self._cfg, self._layer, self._norm_name, self._body = cfg, layer, f"{prefix}{norm}.weight", f"{prefix}{body}."
        self._model: ModelConfig = cfg.model
        self._hidden, self._is_v4 = cfg.model.hidden_size, has_compressed_attention(cfg)

    def _link(self, key: str, name: str, rows: int | Sequence[int], expert: int | None = None, at: int = 0) -> Link:
        chosen = range(rows) if isinstance(rows, int) else rows
        return Link(Weight(key, self._layer, expert), self._body + name, chosen, at)

    def _norm(self, key: str) -> Link:
        return Link(Weight(key, self._layer), self._norm_name, range(self._hidden))

    def _linear(self, key: str, name: str, rows: int | Sequence[int], expert: int | None = None) -> _Links:
        has_bias = self._model.add_bias_linear or (self._model.add_qkv_bias and key.endswith("linear_qkv"))
        for kind in ("weight", "bias") if has_bias else ("weight",):
            yield self._link(f"{key}.{kind}", f"{name}.{kind}", rows, expert)

    def attention(self) -> _Links:
        """Megatron-Core stores one group after another: its query heads, any gates for them, its key and its value."""
        model, head = self._model, self._model.kv_channels
        sharing, copies = model.num_attention_heads // model.num_query_groups, 1 + model.attention_output_gate
        width = copies * sharing + 2
        queries = [one + copy * sharing for one in range(sharing) for copy in range(copies)]  # each before its gate
        yield self._norm("self_attention.linear_qkv.layer_norm_weight")
        for name, places in (("q", queries), ("k", [width - 2]), ("v", [width - 1])):
            heads = [group * width + place for group in range(model.num_query_groups) for place in places]
            rows = [one * head + row for one in heads for row in range(head)]
            yield from self._linear("self_attention.linear_qkv", f"{name}_proj", rows)
        yield from self._linear("self_attention.linear_proj", "o_proj", self._hidden)
        for name in "qk" if model.qk_layernorm else "":
            yield self._link(f"self_attention.{name}_layernorm.weight", f"{name}_norm.weight", head)
        if model.softmax_type == "learnable":
            yield self._link("self_attention.core_attention.softmax_offset", "sinks", model.num_attention_heads)

    def latent_attention(self) -> _Links:
        model, heads = self._model, self._model.num_attention_heads
        queries = heads * (model.qk_head_dim + model.qk_pos_emb_head_dim)
        if model.q_lora_rank is None:
            table = [("q_proj.weight", "q_proj", queries)]
        else:
            table = [
                ("q_down_proj.weight", "q_a_proj", model.q_lora_rank),
                ("q_up_proj.layer_norm_weight", "q_a_layernorm", model.q_lora_rank),
                ("q_up_proj.weight", "q_b_proj", queries),
            ]
        table += [
            ("kv_down_proj.weight", "kv_a_proj_with_mqa", model.kv_lora_rank + model.qk_pos_emb_head_dim),
            ("kv_up_proj.layer_norm_weight", "kv_a_layernorm", model.kv_lora_rank),
            ("kv_up_proj.weight", "kv_b_proj", heads * (model.qk_head_dim + model.v_head_dim)),
            ("proj.weight", "o_proj", self._hidden),
        ]
        yield self._norm("input_layernorm.weight")
        for key, name, rows in table:
            yield self._link(f"self_attention.linear_{key}", f"{name}.weight", rows)

    def compressed(self, symbol: str) -> _Links:
        model, head, latent = self._model, self._model.v_head_dim, self._model.q_lora_rank or 0
        table = [
            ("linear_q_down_proj.weight", "wq_a.weight", latent),
            ("q_layernorm.weight", "q_norm.weight", latent),
            ("linear_q_up_proj.weight", "wq_b.weight", model.num_attention_heads * head),
            ("linear_kv_proj.weight", "wkv.weight", head),
            ("kv_layernorm.weight", "kv_norm.weight", head),
            ("linear_o_group_proj", "wo_a.weight", model.output_projection_groups * model.output_projection_lora_rank),
            ("linear_proj.weight", "wo_b.weight", self._hidden),
        ]
        core, pooled = {"attn_sink": model.num_attention_heads}, {} if symbol == "W" else {"compressor": head}
        if symbol == "C":
            heads, pooled["indexer.compressor"] = model.dsa_indexer_n_heads or 0, model.dsa_indexer_head_dim or 0
            core["indexer.linear_wq_b.weight"] = heads * pooled["indexer.compressor"]
            core["indexer.linear_weights_proj.weight"] = heads
        for path, width in pooled.items():
            core |= {f"{path}.ape": COMPRESSION[symbol], f"{path}.norm.weight": width}
            core |= {f"{path}.linear_{name}.weight": width * (2 if symbol == "C" else 1) for name in ("wkv", "wgate")}
        table += [(f"core_attention.{key}", key.replace("linear_", ""), rows) for key, rows in core.items()]
        yield self._norm("input_layernorm.weight")
        yield from (self._link(f"self_attention.{key}", name, rows) for key, name, rows in table)

    def _mlp(self, key: str, name: str, parts: list[Sequence[int]], outputs: int, expert: int | None = None) -> _Links:
        *first, last = (
            ("w1", "w3", "w2") if self._is_v4 or is_mixtral(self._cfg) else ("gate_proj", "up_proj", "down_proj")
        )
        for kind, rows in zip(first[-len(parts) :], parts, strict=True):
            yield from self._linear(f"{key}linear_fc1", name + kind, rows, expert)
        yield from self._linear(f"{key}linear_fc2", name + last, outputs, expert)

    def _parts(self, width: int) -> list[Sequence[int]]:
        """The rows of an MLP's first linear: the gate's if it has one, then the rest."""
        return [range(width), range(width, 2 * width)] if self._model.gated_linear_unit else [range(width)]

    def _expert_parts(self) -> list[Sequence[int]]:
        """For fused kernels, each rank's rows alternate in blocks. It stores their halves as if they did not."""
        width, block = self._model.moe_ffn_hidden_size or 0, self._model.moe_mlp_glu_interleave_size
        if not (block and self._model.gated_linear_unit):
            return self._parts(width)
        local = width // expert_tensor_parallel_size(self._cfg)

        def stored(part: int, row: int) -> int:
            rank, row = divmod(row, local)
            half, row = divmod((2 * (row // block) + part) * block + row % block, local)
            return half * width + rank * local + row

        return [[stored(part, row) for row in range(width)] for part in range(2)]

    def dense(self) -> _Links:
        yield self._norm("mlp.linear_fc1.layer_norm_weight")
        yield from self._mlp("mlp.", "", self._parts(self._model.ffn_hidden_size), self._hidden)

    def moe(self, hashed: bool = False) -> _Links:
        model, count, parts = self._model, self._model.num_moe_experts or 0, self._expert_parts()
        yield self._norm("pre_mlp_layernorm.weight")
        if model.softmax_type == "learnable":
            yield from self._linear("mlp.router", "router", count)
            yield from self._stacked_experts(count, parts)
            return
        yield self._link("mlp.router.weight", "gate.weight", count)
        if hashed:
            yield self._link("mlp.router.tid2eid", "gate.tid2eid", model.vocab_size)
        elif model.moe_router_enable_expert_bias:
            yield self._link(
                "mlp.router.expert_bias", f"gate.{'bias' if self._is_v4 else 'e_score_correction_bias'}", count
            )
        outputs = model.moe_latent_size or self._hidden
        if model.moe_latent_size:
            yield from self._linear("mlp.fc1_latent_proj", "fc1_latent_proj", outputs)
            yield from self._linear("mlp.fc2_latent_proj", "fc2_latent_proj", self._hidden)
        for expert in range(count):
            yield from self._mlp("mlp.experts.experts.", f"experts.{expert}.", parts, outputs, expert)
        if shared := model.moe_shared_expert_intermediate_size:
            name = "shared_expert." if model.moe_shared_expert_gate else "shared_experts."
            yield from self._mlp("mlp.shared_experts.", name, self._parts(shared), self._hidden)
            if model.moe_shared_expert_gate:
                yield self._link("mlp.shared_experts.gate_weight", "shared_expert_gate.weight", 1)

    def _stacked_experts(self, count: int, parts: list[Sequence[int]]) -> _Links:
        """GPT-OSS, whose gate and linear half alternate row by row."""
        alternating = [row for pair in zip(*parts, strict=True) for row in pair]
        for key, name, rows in (("fc1", "gate_up_proj", alternating), ("fc2", "down_proj", range(self._hidden))):
            for kind, ending in (("weight", ""), ("bias", "_bias")):
                for expert in range(count):
                    weight = Weight(f"mlp.experts.experts.linear_{key}.{kind}", self._layer, expert)
                    yield Link(weight, f"{self._body}experts.{name}{ending}", rows, stacked=True)

    def mamba(self) -> _Links:
        """A checkpoint holds the parts of the input projection and the convolution under keys of their own."""
        heads = mamba_heads(self._cfg)
        inner, state = heads * self._model.mamba_head_dim, self._model.mamba_num_groups * self._model.mamba_state_dim
        mixed = {"x": inner, "B": state, "C": state}
        projected = {"z": inner, **mixed, "dt": heads}
        yield self._norm("mixer.in_proj.layer_norm_weight")
        for name, parts in (("in_proj.weight", projected), ("conv1d.weight", mixed), ("conv1d.bias", mixed)):
            at = 0
            for part, rows in parts.items():
                yield self._link(f"mixer.{name}.{part}", name, rows, at=at)
                at += rows
        whole = {"A_log": heads, "D": heads, "dt_bias": heads, "norm.weight": inner, "out_proj.weight": self._hidden}
        for name, rows in whole.items():
            yield self._link(f"mixer.{name}", name, rows)

    def delta_net(self) -> _Links:
        """Transformers stores the input projection by key head, and a checkpoint by part, under keys of their own."""
        model, groups = self._model, self._model.linear_num_key_heads
        keys, sharing = model.linear_key_head_dim, model.linear_num_value_heads // groups
        values = sharing * model.linear_value_head_dim
        mixed = {"query": keys, "key": keys, "value": values}
        yield self._norm("self_attention.in_proj.layer_norm_weight")
        for key, name, parts, repeats in (
            ("in_proj", "in_proj_qkvz", mixed | {"z": values}, groups),
            ("in_proj", "in_proj_ba", {"beta": sharing, "alpha": sharing}, groups),
            ("conv1d", "conv1d", {part: groups * size for part, size in mixed.items()}, 1),
        ):
            at = 0
            for group, (part, size) in product(range(repeats), parts.items()):
                rows = range(group * size, (group + 1) * size)
                yield self._link(f"self_attention.{key}.weight.{part}", f"{name}.weight", rows, at=at)
                at += size
        for name, count in {
            "A_log": groups * sharing,
            "dt_bias": groups * sharing,
            "out_proj.weight": self._hidden,
        }.items():
            yield self._link(f"self_attention.{name}", name, count)
        norm = self._link("self_attention.out_norm.weight", "norm.weight", model.linear_value_head_dim)
        yield replace(norm, plus=1)  # This one norm of theirs is not centred on zero.


def weight_at(key: str, offset: Sequence[int]) -> tuple[Weight, int]:
    """Whose shard stands at `offset` under a checkpoint's key, and how many leading axes say so.

    Layers that are all alike share a key and an axis, and so do a layer's experts.
    """
    if not key.startswith("decoder.layers."):
        return Weight(key), 0
    key = key.removeprefix("decoder.layers.")
    number, _, rest = key.partition(".")
    key, layer, axes = (rest, int(number), 0) if number.isdecimal() else (key, offset[0], 1)
    key = key.removeprefix("inner_layer.")  # within a hyper-connection
    if key.startswith("mlp.experts."):
        return Weight(key, layer, offset[axes]), axes + 1
    return Weight(key, layer), axes
