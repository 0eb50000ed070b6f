"""Multi-head latent attention: queries, keys and values come from narrow latents (DeepSeek-V2, section 2.1)."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import has_compressed_attention
from perf_recipes.findings import Problem, setting
from perf_recipes.model.context import Matrix, Width
from perf_recipes.model.kernels import elementwise, linear, tensor_parallel
from perf_recipes.model.layers.attention import GROUPS, HEADS, HEADS_PER_GROUP, Attention
from perf_recipes.model.layers.base import Operation, Tensor

_OF_OTHERS = ("rotary_base", "rotary_percent", "output_projection_")


class LatentAttention(Attention):
    """Without `q_lora_rank`, the queries come straight from the input."""

    title, rotary_key = "latent attention", "model.qk_pos_emb_head_dim"
    keys = f"{Attention.keys} q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim"

    @classmethod
    def applies(cls, cfg: ConfigContainer) -> bool:
        return cfg.model.multi_latent_attention and not has_compressed_attention(cfg)

    @classmethod
    def owns(cls, name: str) -> bool:
        from perf_recipes.config.megatron_fields import LATENT_ATTENTION_ONLY

        return f"model.{name}" in LATENT_ATTENTION_ONLY and not name.startswith(_OF_OTHERS)

    def matrices(self) -> list[Matrix]:
        ctx, model, heads, (key, value) = self.ctx, self.model, self.model.num_attention_heads, self.head_sizes()
        query_latent = Width(model.q_lora_rank, "q_lora_rank") if model.q_lora_rank else ctx.hidden
        queries, output = Width(heads * key, "qk_head_dim", ctx.tp), Width(heads * value, "v_head_dim", ctx.tp)
        unfolded = Width(heads * (model.qk_head_dim + value), "qk_head_dim", ctx.tp)
        compressed = Width(model.kv_lora_rank + model.qk_pos_emb_head_dim, "qk_pos_emb_head_dim")
        found = [
            ctx.matrix("self_attention.linear_proj", ctx.hidden, output, bias=model.add_bias_linear),
            ctx.matrix("self_attention.linear_q_up_proj", queries, query_latent),
            ctx.matrix("self_attention.linear_kv_up_proj", unfolded, Width(model.kv_lora_rank, "kv_lora_rank")),
            ctx.matrix("self_attention.linear_kv_down_proj", compressed, ctx.hidden),
        ]
        if model.q_lora_rank:
            found.append(ctx.matrix("self_attention.linear_q_down_proj", query_latent, ctx.hidden))
        return found

    def multiply_adds(self) -> float:
        """Megatron-Bridge's count includes the latents' norms."""
        return super().multiply_adds() + self._normed_width()

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        return {"mla_up_proj": "cheap", **super().recomputable()}

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        yield from super().proxy_sizes(is_typed)
        yield {"q_lora_rank": self.model.q_lora_rank and 64, "kv_lora_rank": 32}
        yield {"qk_head_dim": 32, "qk_pos_emb_head_dim": 16, "v_head_dim": 32}

    def constraints(self) -> Iterator[Problem]:
        cfg, model, heads = self.cfg, self.model, self.model.num_attention_heads
        yield from super().constraints()
        if model.num_query_groups < heads:
            cause = f"{setting(cfg, GROUPS)}, but latent attention has a key-value head for each of {HEADS}={heads}."
            yield HEADS_PER_GROUP.error((GROUPS, HEADS), f"{cause} Try {heads}.", {GROUPS: heads})

    def _normed_width(self) -> int:
        return (self.model.q_lora_rank or 0) + self.model.kv_lora_rank

    def _projection_tensors(self) -> Iterator[Tensor]:
        ctx, down, latents = self.ctx, self.weights[3].format, self.ctx.sp_tokens * self._normed_width()
        normed = Tensor("normed input", ctx.stream, down.one_way, offloaded_by="qkv_linear")
        if not self.model.mla_down_proj_fusion:  # Two projections, each of which quantizes it for itself.
            normed = normed._replace(values=ctx.stream * (1 + down.is_quantized), recomputed_by=("layernorm",))
        yield normed
        yield Tensor("latents", latents, ctx.plain.bytes, offloaded_by="qkv_linear")
        yield Tensor("normed latents", latents, down.one_way, recomputed_by=("mla_up_proj",), offloaded_by="qkv_linear")

    def _projections(self) -> Iterator[Operation]:
        ctx, (key, value), (output, queries, keys, down, *_) = self.ctx, self.head_sizes(), self.weights
        latents = self._normed_width() + self.model.qk_pos_emb_head_dim
        work = linear(ctx, down._replace(outputs=down.outputs._replace(size=latents))).add(linear(ctx, output))
        yield Operation(work.add(elementwise(ctx, ctx.sp_tokens * latents, 9, 15)).add(tensor_parallel(ctx)))
        values = ctx.tokens * self._local_heads()[0] * (2 * key + value)
        rotation = elementwise(ctx, values, 4 if self.model.apply_rope_fusion else 8, 8)
        yield Operation(rotation.add(linear(ctx, queries)).add(linear(ctx, keys)), ("mla_up_proj",))
