"""`ModelSpec`: a config's layers, by pipeline stage."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import (
    decoder_symbols,
    delta_net_mask,
    layer_symbols,
    moe_layer_mask,
    mtp_symbols,
    symbols_per_layer,
    window_mask,
)
from perf_recipes.findings import Problem
from perf_recipes.model import hyper_connections, pipeline
from perf_recipes.model.context import Context, Matrix
from perf_recipes.model.layers import KINDS
from perf_recipes.model.layers.base import DecoderLayer, Layer
from perf_recipes.model.layers.vocabulary import Embedding, MtpProjection, Output
from perf_recipes.model.precision import quantized_layers
from perf_recipes.model.work import Collective

# Rotary scaling and the sequence length are left out, because a run that extends the context changes them on purpose.
_SHARED_KEYS = """num_layers hidden_size vocab_size share_embeddings_and_output_weights normalization activation_func
    gated_linear_unit add_bias_linear multi_latent_attention num_moe_experts mtp_use_repeated_layer
    layernorm_zero_centered_gamma"""
_OTHER_ARCHITECTURES = ("moe_shortcut_connection",)


class Block(NamedTuple):
    """What is recomputed, offloaded or gathered as one: a numbered layer of the model, or one of its ends."""

    layers: tuple[Layer, ...]
    recomputed: bool = False
    offloaded: bool = False


class ModelSpec:
    """Alike layers are one object, so a sum works each out once. It is valid until the config changes.

    All but `stages` and `held` can be read of a config that fails its checks.
    """

    def __init__(self, cfg: ConfigContainer) -> None:
        self.cfg = cfg
        self.kinds = kinds_of(cfg)
        self._contexts = {"decoder": Context(cfg), "plain": Context(cfg, quantized=False)}
        self._layers: dict[tuple[str, str, bool], DecoderLayer] = {}
        self.embedding = Embedding(self._contexts["plain"])
        self.output = Output(self._contexts["plain"])
        self.depths = cfg.model.mtp_num_layers or 0
        self.mtp: list[Block] = []
        """One depth of multi-token prediction."""
        if self.depths:
            self._contexts["mtp"] = context = Context(cfg, in_mtp=True)
            layers = Block(self._built(mtp_symbols(cfg), "mtp"), cfg.model.recompute_method == "uniform")
            self.mtp = [Block((self.embedding, MtpProjection(context))), layers]

    @cached_property
    def decoder(self) -> list[Block]:
        """Its layers in order. Block recompute, which depends on the stages, is not marked here."""
        cfg, model, symbols = self.cfg, self.cfg.model, decoder_symbols(self.cfg)
        width, quantized = symbols_per_layer(cfg), quantized_layers(cfg)
        recomputed = model.recompute_granularity == "full" and model.recompute_method != "block"
        offloaded = model.cpu_offloading_num_layers if model.cpu_offloading else 0
        places = [
            (symbols[width * index : width * (index + 1)], index in quantized, window, index < offloaded)
            for index, window in zip(range(len(symbols) // width), chain(window_mask(cfg), repeat(0)), strict=False)
        ]
        blocks = {
            place: Block(self._built(place[0], "decoder" if place[1] else "plain", place[2]), recomputed, place[3])
            for place in dict.fromkeys(places)
        }
        return [blocks[place] for place in places]

    @cached_property
    def stages(self) -> list[tuple[Block, ...]]:
        """What a microbatch runs in each stage. Rank r has the stages r, r + PP, and so on."""
        model, found = self.cfg.model, []
        is_by_block = model.recompute_granularity == "full" and model.recompute_method == "block"
        for stage in pipeline.stages(self.cfg):
            blocks = self.decoder[stage.layers.start : stage.layers.stop]
            for index, block in enumerate(blocks[: model.recompute_num_layers or 1] if is_by_block else ()):
                blocks[index] = block._replace(recomputed=True)
            first = [Block((self.embedding,))] if stage.has_embedding else []
            last = [Block((self.output,))] if stage.has_loss else []
            found.append((*first, *blocks, *(self.mtp * self.depths if stage.has_mtp else ()), *last))
        return found

    def chunks(self, rank: int) -> tuple[tuple[Block, ...], ...]:
        """A pipeline rank's stages."""
        return tuple(self.stages[rank :: self.cfg.model.pipeline_model_parallel_size])

    def held(self, blocks: Iterable[Block]) -> Counter[Layer]:
        """How many of each layer's weights these blocks have between them. Shared weights count once."""
        counts = Counter[Layer]()
        for block, times in Counter(blocks).items():
            is_repeated = self.cfg.model.mtp_use_repeated_layer and block in self.mtp
            for layer in block.layers:
                counts[layer] += 1 if is_repeated else times
        if self.embedding in counts:  # Multi-token prediction embeds the next tokens itself.
            counts[self.embedding] = int(
                not (self.output in counts and self.cfg.model.share_embeddings_and_output_weights)
            )
        return +counts

    def handover(self) -> Collective:
        """A hidden state on its way to the next stage, or its gradient on the way back."""
        ctx, ranks = self.embedding.ctx, self.cfg.model.pipeline_model_parallel_size
        return Collective("pp", "sendrecv", ranks, self.cfg.target.num_gpus // ranks, ctx.residual * ctx.plain.bytes)

    def blocks(self) -> list[Block]:
        """All that a microbatch runs."""
        return [Block((self.embedding,)), *self.decoder, *self.mtp * self.depths, Block((self.output,))]

    @cached_property
    def layers(self) -> list[Layer]:
        """One of each."""
        return list(dict.fromkeys(layer for block in dict.fromkeys(self.blocks()) for layer in block.layers))

    def decoder_kinds(self) -> list[DecoderLayer]:
        """A layer of each kind that the model has, or that Megatron-Core's config holds it to in any case."""
        symbols = layer_symbols(self.cfg)
        return list(
            self._built(symbol for symbol, kind in self.kinds.items() if kind.always_built or symbol in symbols)
        )

    def constraints(self) -> Iterator[Problem]:
        """Why the layers cannot be built at these sizes."""
        for layer in (*self.decoder_kinds(), *(self.mtp[0].layers if self.mtp else ())):
            yield from layer.constraints()

    def recomputable(self, *costs: str) -> list[str]:
        """The entries of `model.recompute_modules` that the model's layers offer at these costs."""
        layers = [layer for layer in self.layers if isinstance(layer, DecoderLayer)]
        return list({name: None for one in layers for name, cost in one.recomputable().items() if cost in costs})

    def load_spread(self) -> float:
        """That of the least even layer."""
        return max(layer.load_spread() for layer in self.layers)

    def unmodelled(self) -> list[str]:
        """The keys that are set, that change the architecture, and that none of the layers declares."""
        chosen = [name for name in _OTHER_ARCHITECTURES if self.cfg.get(f"model.{name}")]
        return [f"model.{name}" for name in chosen if not any(name in layer.keys.split() for layer in self.layers)]

    def architecture(self) -> dict[str, Any]:
        """What decides the weights' shapes or their meaning, by key."""
        cfg, model = self.cfg, self.cfg.model
        values = {name: cfg.get(f"model.{name}") for name in _SHARED_KEYS.split()}
        names = hyper_connections.KEYS.split()
        values |= {name: getattr(model, name) for name in (names if model.enable_mhc_connections else names[:1])}
        values |= {"mtp_num_layers": self.depths, "window_size": model.window_size if any(window_mask(cfg)) else None}
        if model.hybrid_layer_pattern is not None:
            values |= {"hybrid_layer_pattern": decoder_symbols(cfg), "mtp_hybrid_override_pattern": mtp_symbols(cfg)}
        else:
            values["linear_attention_freq"] = [index for index, one in enumerate(delta_net_mask(cfg)) if one]
            if model.num_moe_experts:
                values["moe_layer_freq"] = "".join("-E"[is_moe] for is_moe in moe_layer_mask(cfg))
        for layer in self.layers:
            values |= layer.architecture()
        return {f"model.{name}": value for name, value in values.items()}

    def _built(self, symbols: Iterable[str], place: str = "decoder", windowed: int = 0) -> tuple[DecoderLayer, ...]:
        keys = [(symbol, place, bool(windowed)) for symbol in symbols if symbol in self.kinds]
        for key in keys:
            if key not in self._layers:
                self._layers[key] = self.kinds[key[0]](self._contexts[place], windowed=key[2])
        return tuple(self._layers[key] for key in keys)


def kinds_of(cfg: ConfigContainer) -> dict[str, type[DecoderLayer]]:
    """What each symbol stands for in this config."""
    return {kind.symbol: kind for kind in KINDS if kind.applies(cfg)}


def local_parameters(cfg: ConfigContainer, matrix: Matrix) -> tuple[float, float]:
    """A rank's part of a matrix and of its bias, before data parallelism shards them."""
    copies = matrix.experts / cfg.model.expert_model_parallel_size if matrix.experts else 1
    outputs = copies * matrix.outputs.local
    return outputs * matrix.inputs.local, outputs if matrix.has_bias else 0


def rank_parameters(cfg: ConfigContainer, held: Counter[Layer]) -> tuple[float, float]:
    """A rank's part of these layers: outside the routed experts, and in them."""
    sums = [sum(count * float(layer.other_parameters()) for layer, count in held.items()), 0.0]
    for layer, count in held.items():
        for matrix in layer.weights:
            sums[bool(matrix.experts)] += count * sum(local_parameters(cfg, matrix))
    return sums[0], sums[1]


def parameter_count(cfg: ConfigContainer) -> int:
    """Trainable parameters of the model as built, with vocabulary padding and multi-token prediction."""
    spec, total = ModelSpec(cfg), 0
    for layer, count in spec.held(spec.blocks()).items():
        sizes = (one.outputs.size * (one.inputs.size + one.has_bias) * (one.experts or 1) for one in layer.weights)
        total += count * (sum(sizes) + layer.other_parameters())
    return total


def flops_per_token(cfg: ConfigContainer) -> int:
    """Model FLOPs to train on one token: 2 for each multiply-add, and a backward pass of twice the forward.

    Recompute, routers and softmax are not counted. This is Megatron-Bridge's convention, so TFLOP/s compare with its
    published figures, except that a Mamba layer counts at its true width and not at twice the hidden size.
    """
    blocks = Counter(ModelSpec(cfg).blocks())
    return round(6 * sum(count * layer.multiply_adds() for block, count in blocks.items() for layer in block.layers))
