"""DeepSeek-V4's attention. All heads share one key, which is also the value.

A query sees a window of tokens (W). Besides, it sees a pooled key for every 128 earlier tokens (H), or those of the
pooled keys for every 4 that a small indexer scores highest (C).
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

from perf_recipes.config.arithmetic import CP, TP
from perf_recipes.config.layers import COMPRESSION
from perf_recipes.findings import Problem, Rule, must_divide, setting
from perf_recipes.model.context import Matrix, Width
from perf_recipes.model.kernels import elementwise, linear
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor
from perf_recipes.model.precision import FP32
from perf_recipes.model.work import Collective, Work, total

COMPRESSED_ATTENTION = Rule("compressed-attention", "impossible")

_UP = ("mla_up_proj",)
_INDEX = 4  # bytes
_ROTATED = "model.qk_pos_emb_head_dim"


class WindowAttention(DecoderLayer):
    """The projections and the kernel, which the other two share."""

    symbol, title, scope, norm = "W", "compressed attention", "attn", "attn_norm"
    keys = """num_attention_heads qk_layernorm q_lora_rank v_head_dim qk_pos_emb_head_dim csa_window_size
        output_projection_groups output_projection_lora_rank"""
    modules = "attn core_attn mla_up_proj attn_norm attn_proj"

    @classmethod
    def owns(cls, name: str) -> bool:
        own = name.startswith(("csa_", "dsa_", "output_projection_"))
        return own or name in (
            "q_lora_rank",
            "v_head_dim",
            "qk_pos_emb_head_dim",
            "rotary_scaling_factor",
            "original_max_position_embeddings",
            "beta_fast",
            "beta_slow",
        )

    @property
    def ratio(self) -> int:
        """How many tokens a pooled key stands for."""
        return COMPRESSION[self.symbol]

    def matrices(self) -> list[Matrix]:
        ctx, model = self.ctx, self.model
        heads, groups = model.num_attention_heads * model.v_head_dim, model.output_projection_groups
        narrowed = Width(groups * model.output_projection_lora_rank, "output_projection_lora_rank")
        grouped = narrowed, Width(heads // groups, "v_head_dim")
        return [
            ctx.matrix("self_attention.linear_q_down_proj", self._latent(), ctx.hidden),
            ctx.matrix("self_attention.linear_q_up_proj", Width(heads, "v_head_dim"), self._latent()),
            ctx.matrix("self_attention.linear_kv_proj", Width(model.v_head_dim, "v_head_dim"), ctx.hidden),
            Matrix("self_attention.linear_o_group_proj", *grouped, ctx.plain, ctx.plain),
            ctx.matrix("self_attention.linear_proj", ctx.hidden, narrowed, bias=model.add_bias_linear),
        ]

    def other_parameters(self) -> int:
        """With a sink for each head."""
        norms = self.ctx.norm_parameters(self._latent().size + self.model.v_head_dim) if self.model.qk_layernorm else 0
        return super().other_parameters() + norms + self.model.num_attention_heads

    def multiply_adds(self) -> float:
        """Megatron-Bridge's count includes the latents' norms, and a full window for the first tokens too."""
        model = self.model
        core = 2 * model.num_attention_heads * model.v_head_dim * self._keys_seen()
        return super().multiply_adds() + self._latent().size + model.v_head_dim + core

    def tensors(self) -> Iterator[Tensor]:
        ctx, model, plain, (down, up, _, _, output, *_) = self.ctx, self.model, self.ctx.plain.bytes, self.weights
        queries, latents = ctx.tokens * up.outputs.size, ctx.tokens * up.inputs.size
        yield from super().tensors()
        if down.format.is_quantized:
            yield Tensor("quantized input of the queries", ctx.stream, down.format.one_way)
            yield Tensor("quantized input of the key", ctx.stream, down.format.one_way, recomputed_by=_UP)
        if self.ratio or not down.format.is_quantized or _UP[0] in ctx.recomputed:
            yield Tensor("normed input", ctx.stream, plain, recomputed_by=("layernorm", "mhc"))
        yield Tensor("latents, before and after their norm", 2 * latents, plain)
        yield Tensor("queries before their norm", queries, plain, recomputed_by=_UP)
        yield Tensor("queries", queries, plain, recomputed_by=_UP, offloaded_by="core_attn")
        yield Tensor("key, before and after its norm", 2 * ctx.tokens * model.v_head_dim, plain, recomputed_by=_UP)
        yield Tensor("indices", ctx.tokens * self._key_slots(), _INDEX)
        yield Tensor("log-sum-exp", ctx.tokens * model.num_attention_heads, FP32.bytes)
        if not self._is_fused():  # Every query has its own FP32 copy of the keys that it sees.
            slots = ctx.tokens * self._key_slots()
            yield Tensor(
                "gathered keys and scores", slots * (model.v_head_dim + 3 * model.num_attention_heads), FP32.bytes
            )
            yield Tensor("their gradients", 2 * slots * model.v_head_dim, FP32.bytes, "workspace")
        yield Tensor("attention output", queries * (1 if model.apply_rope_fusion else 2), plain)
        yield Tensor("narrowed output", ctx.tokens * output.inputs.size, plain, offloaded_by="attn_proj")
        yield Tensor("gradients", 4 * queries + ctx.residual, plain, "workspace")
        yield Tensor(
            "output",
            ctx.stream if self.cfg.get("model.mhc_recompute_attn_cuda_graph_split") else ctx.residual,
            plain,
            "graph",
        )

    def operations(self) -> Iterator[Operation]:
        ctx, model, (down, up, key, *rest) = self.ctx, self.model, self.weights
        queries = ctx.tokens * up.outputs.size
        rotation = 4 * model.qk_pos_emb_head_dim / model.v_head_dim if model.apply_rope_fusion else 8
        yield from super().operations()
        yield Operation(
            total(linear(ctx, one) for one in (down, *rest)).add(elementwise(ctx, ctx.tokens * down.outputs.size, 5, 3))
        )
        yield Operation(linear(ctx, up).add(linear(ctx, key)).add(elementwise(ctx, queries, 5 + rotation, 10)), _UP)
        scores = ctx.tokens * model.num_attention_heads * self._keys_seen()
        core = Work({"attention": 14 * scores * model.v_head_dim, "softmax": scores})
        core.add(elementwise(ctx, ctx.tokens * self._keys_seen() * model.v_head_dim, 0 if self._is_fused() else 16, 0))
        yield Operation(core.add(elementwise(ctx, queries, 10 + rotation, 15)).add(self._context_exchange()))

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        return {"mla_up_proj": "cheap", **({"mhc": "light"} if self.model.enable_mhc_connections else {})}

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        yield {
            "num_attention_heads": 4,
            "num_query_groups": 1,
            "q_lora_rank": 64,
            "v_head_dim": 32,
            "qk_pos_emb_head_dim": 16,
        }
        groups = math.gcd(self.model.num_attention_heads, 2)
        yield {
            "kv_channels": 32,
            "csa_window_size": 32,
            "output_projection_groups": groups,
            "output_projection_lora_rank": 32,
        }

    def constraints(self) -> Iterator[Problem]:
        cfg, model, rule = self.cfg, self.model, COMPRESSED_ATTENTION
        required = {
            "model.experimental_attention_variant": "dsv4_hybrid",
            "model.multi_latent_attention": True,
            TP: 1,
            "model.attention_dropout": 0.0,
            "model.rotary_percent": 1.0,
            "model.rope_type": "yarn",
        }
        for key, value in required.items():
            if cfg.get(key) != value:
                message = f"Compressed attention does not support {setting(cfg, key)}. Try {key}={value}."
                yield rule.error((key,), message, {key: value})
        yield from self._must_be_set({"model.q_lora_rank": 1024})
        yield from self._must_hold_rotation("model.v_head_dim")
        heads = model.num_attention_heads * model.v_head_dim
        if heads % model.output_projection_groups:
            yield from must_divide(cfg, rule, "model.num_attention_heads", "model.output_projection_groups")
        least = max(self.ratio, model.csa_window_size if model.context_parallel_size > 1 else 0)
        if model.seq_length < (least := least * model.context_parallel_size):
            message = (
                f"{setting(cfg, 'model.seq_length')} is too short: each rank needs the tokens of one compressed key "
                f"and, under context parallelism, of one window. Try {least}."
            )
            yield rule.error(("model.seq_length", CP), message, {"model.seq_length": least})

    def _must_be_set(self, usual: dict[str, int]) -> Iterator[Problem]:
        for key, value in usual.items():
            if not self.cfg.get(key):
                message = f"{self.symbol} layers require {key}. Try {key}={value}."
                yield COMPRESSED_ATTENTION.error((key,), message, {key: value})

    def _must_hold_rotation(self, key: str) -> Iterator[Problem]:
        size, rotated = self.cfg.get(key), self.cfg.get(_ROTATED)
        if size and (rotated % 2 or rotated >= size):
            fitting = max(size // 4 * 2, 2)
            message = f"{setting(self.cfg, _ROTATED)} must be even, and less than {key}={size}. Try {fitting}."
            yield COMPRESSED_ATTENTION.error((_ROTATED, key), message, {_ROTATED: fitting})

    def _latent(self) -> Width:
        return Width(self.model.q_lora_rank or 0, "q_lora_rank")

    def _is_fused(self) -> bool:
        return self.cfg.get("model.dsa_kernel_backend") != "none" and self.model.attention_backend != "unfused"

    def _pooled_slots(self) -> int:
        """The most pooled keys that a query sees."""
        return self.model.seq_length // self.ratio if self.ratio else 0

    def _key_slots(self) -> int:
        return self.model.csa_window_size + self._pooled_slots()

    def _keys_seen(self) -> float:
        """By the average query. Early ones have fewer pooled keys before them."""
        most = self._pooled_slots()
        return self.model.csa_window_size + most * (1 - most * self.ratio / (2 * self.model.seq_length))

    def _context_exchange(self) -> Work:
        """A rank gets one window from the rank before it, and all ranks' pooled keys."""
        ctx, model, ranks = self.ctx, self.model, self.model.context_parallel_size
        if ranks == 1:
            return Work()
        window = model.csa_window_size * ctx.hidden.size * ctx.plain.bytes
        work = Work({Collective("cp", "sendrecv", ranks, 1, window, "window"): 2})
        if self.ratio:
            pooled = ctx.tokens * ranks / self.ratio * model.v_head_dim * ctx.plain.bytes
            work[Collective("cp", "all_gather", ranks, 1, pooled, "keys and values")] = 2
        return work


class HeavilyCompressedAttention(WindowAttention):
    """A pooled key is a softmax-weighted sum of its tokens. Pooling is never quantized."""

    symbol = "H"

    def matrices(self) -> list[Matrix]:
        return super().matrices() + self._compressor("compressor", Width(self.model.v_head_dim, "v_head_dim"))

    def other_parameters(self) -> int:
        """Each compressor has a norm, and a bias for each place in a group."""
        return super().other_parameters() + (self.ratio * self._overlap() + 1) * self._pooled_width()

    def tensors(self) -> Iterator[Tensor]:
        ctx, width = self.ctx, self._pooled_width()
        yield from super().tensors()
        yield Tensor("values and weights to pool", 2 * ctx.tokens * self._overlap() * width, FP32.bytes)
        pooled = ctx.tokens * self.model.context_parallel_size / self.ratio
        yield Tensor("all keys", (ctx.tokens + pooled) * self.model.v_head_dim, ctx.plain.bytes)
        if self.model.context_parallel_size > 1:
            yield Tensor("input, regrouped for pooling", ctx.stream, ctx.plain.bytes)

    def operations(self) -> Iterator[Operation]:
        yield from super().operations()
        yield Operation(elementwise(self.ctx, self.ctx.tokens * self._overlap() * self._pooled_width(), 50, 40))

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        yield from super().proxy_sizes(is_typed)
        yield {"seq_length": max(self.model.seq_length, 2 * self.ratio)}

    def _overlap(self) -> int:
        """Into how many pooled keys a token goes."""
        return 1

    def _pooled_width(self) -> int:
        return self.model.v_head_dim

    def _compressor(self, path: str, head: Width) -> list[Matrix]:
        outputs = head._replace(size=head.size * self._overlap())
        return [self._unquantized(f"{path}.{name}", outputs) for name in ("linear_wkv", "linear_wgate")]

    def _unquantized(self, path: str, outputs: Width) -> Matrix:
        return Matrix(f"self_attention.core_attention.{path}", outputs, self.ctx.hidden, self.ctx.plain, self.ctx.plain)


class CompressedSparseAttention(HeavilyCompressedAttention):
    """The indexer has queries and pooled keys of its own. Its gradients are worked out in the forward pass."""

    symbol = "C"
    keys = f"{WindowAttention.keys} dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk"

    def matrices(self) -> list[Matrix]:
        if not self._has_indexer():
            return super().matrices()
        head = Width(self.model.dsa_indexer_head_dim or 0, "dsa_indexer_head_dim")
        queries = head._replace(size=self._indexer_width())
        return [
            *super().matrices(),
            *self._compressor("indexer.compressor", head),
            self._unquantized(
                "indexer.linear_weights_proj", Width(self.model.dsa_indexer_n_heads or 0, "dsa_indexer_n_heads")
            ),
            self.ctx.matrix("self_attention.core_attention.indexer.linear_wq_b", queries, self._latent()),
        ]

    def multiply_adds(self) -> float:
        """Megatron-Bridge's count has the indexer score every pooled key, and backward too."""
        return super().multiply_adds() + self._indexer_width() * self.model.seq_length / self.ratio

    def tensors(self) -> Iterator[Tensor]:
        ctx = self.ctx
        yield from super().tensors()
        yield Tensor("gradient of the indexer's queries", ctx.tokens * self._indexer_width(), ctx.plain.bytes)

    def operations(self) -> Iterator[Operation]:
        """It scores the earlier pooled keys. Its loss scores the chosen ones again, by attention and by itself."""
        ctx, model = self.ctx, self.model
        yield from super().operations()
        if self._has_indexer():
            scored, chosen = model.seq_length / self.ratio / 2, self._keys_seen() - model.csa_window_size
            taught = (chosen if model.dsa_indexer_use_sparse_loss else scored) * bool(model.dsa_indexer_loss_coeff)
            products = self._indexer_width() * (scored + 3 * taught) + self.weights[1].outputs.size * taught
            work = Work({"attention": 2 * ctx.tokens * products})
            work.add(elementwise(ctx, ctx.tokens * self._indexer_width(), 12, 15))
            yield Operation(work.add(elementwise(ctx, ctx.tokens * (scored + 4 * chosen), 8, 40)))

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        yield from super().proxy_sizes(is_typed)
        yield {"dsa_indexer_n_heads": 4, "dsa_indexer_head_dim": 32, "dsa_indexer_topk": 16}

    def constraints(self) -> Iterator[Problem]:
        yield from super().constraints()
        if self._has_indexer():
            usual = {"n_heads": 64, "head_dim": 128, "topk": 512}
            yield from self._must_be_set({f"model.dsa_indexer_{name}": value for name, value in usual.items()})
            yield from self._must_hold_rotation("model.dsa_indexer_head_dim")

    def _has_indexer(self) -> bool:
        return not self.cfg.get("model.csa_dense_mode")

    def _indexer_width(self) -> int:
        return (self.model.dsa_indexer_n_heads or 0) * (self.model.dsa_indexer_head_dim or 0) * self._has_indexer()

    def _overlap(self) -> int:
        return 2

    def _pooled_width(self) -> int:
        return self.model.v_head_dim + (self.model.dsa_indexer_head_dim or 0) * self._has_indexer()

    def _pooled_slots(self) -> int:
        every = super()._pooled_slots()
        return min(every, self.model.dsa_indexer_topk or 0) if self._has_indexer() else every
