"""What a kind of layer declares."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal

from perf_recipes.config import ConfigContainer
from perf_recipes.findings import Problem, Rule
from perf_recipes.model import hyper_connections
from perf_recipes.model.context import Context, Matrix
from perf_recipes.model.kernels import elementwise
from perf_recipes.model.tensors import Lifetime
from perf_recipes.model.tensors import Operation as Operation
from perf_recipes.model.tensors import Tensor as Tensor

PER_LAYER_LIST = Rule("per-layer-list", "impossible")
UNREAD_LAYER_LIST = Rule("unread-layer-list", "policy")


class Layer:
    """A part of the model, at a config's sizes."""

    scope: ClassVar[str] = ""
    """The entry of `model.cuda_graph_modules` that captures all of it."""
    keys: ClassVar[str] = ""
    """The keys of the model section that decide the shapes or the meaning of its weights."""

    def __init__(self, ctx: Context, *, windowed: bool = False) -> None:
        self.ctx, self.cfg, self.model, self.windowed = ctx, ctx.cfg, ctx.cfg.model, windowed

    def matrices(self) -> list[Matrix]:
        """The weights of its linear layers."""
        raise NotImplementedError

    def other_parameters(self) -> int:
        """Norms, routers and convolutions, which every tensor-parallel rank is taken to hold whole."""
        return 0

    def tensors(self) -> Iterator[Tensor]:
        """What it saves for the backward pass, and what that pass needs besides."""
        raise NotImplementedError

    def operations(self) -> Iterator[Operation]:
        """Its work for one microbatch, forward and backward."""
        raise NotImplementedError

    def multiply_adds(self) -> float:
        """For one token's forward pass."""
        topk = self.model.moe_router_topk
        return sum(one.outputs.size * one.inputs.size * (topk if one.experts else 1) for one in self.weights)

    def load_spread(self) -> float:
        """By how many standard deviations of one expert's load, as a share of it, the busiest rank exceeds the mean."""
        return 0

    def hides(self) -> frozenset[str]:
        """The groups whose traffic its own kernels run beside their computation."""
        return frozenset()

    def constraints(self) -> Iterator[Problem]:
        """Why it cannot be built at these sizes."""
        yield from ()

    def architecture(self) -> dict[str, Any]:
        """The value of each of `keys`."""
        return {name: getattr(self.model, name) for name in self.keys.split()}

    @cached_property
    def weights(self) -> list[Matrix]:
        """`matrices`, worked out once."""
        return self.matrices()

    @cached_property
    def allocations(self) -> list[tuple[Lifetime, float, bool]]:
        """For each tensor under this config: its lifetime, its bytes, and whether a per-layer graph captures it."""
        ctx, found, is_graphed = self.ctx, [], self.ctx.is_graphed(self.scope)
        for _, values, bytes_each, lifetime, recomputed_by, offloaded_by, scope in self.tensors():
            if not ctx.recomputed.isdisjoint(recomputed_by):
                lifetime = "recomputed"
            elif offloaded_by in ctx.offloaded and values >= self.cfg.get("model.min_offloaded_tensor_size"):
                lifetime = "offloaded"
            found.append((lifetime, values * bytes_each, is_graphed or (bool(scope) and ctx.is_graphed(scope))))
        return found


class DecoderLayer(Layer):
    """A norm, a branch and a residual add: one layer of a hybrid, or half of a transformer's."""

    symbol: ClassVar[str]
    """Its letter in `model.hybrid_layer_pattern`."""
    title: ClassVar[str]
    prefix: ClassVar[str] = ""
    """Keys that begin so have no effect on a model without it."""
    norm: ClassVar[str] = ""
    """Its norm's name in `model.offload_modules`."""
    norm_scope: ClassVar[str] = ""
    modules: ClassVar[str] = ""
    """Its entries in the lists of modules to recompute, offload or capture."""
    always_built: ClassVar[bool] = False
    """Whether Megatron-Core's config holds even a model without it to its constraints."""

    @classmethod
    def applies(cls, cfg: ConfigContainer) -> bool:
        """Whether the config chooses it over the earlier kinds that have its symbol."""
        return True

    @classmethod
    def owns(cls, name: str) -> bool:
        """Whether only this kind reads a key of the model section."""
        return bool(cls.prefix) and name.startswith(cls.prefix)

    def other_parameters(self) -> int:
        """The norm, and any hyper-connection."""
        return self.ctx.norm_parameters(self.model.hidden_size) + hyper_connections.parameters(self.ctx)

    def tensors(self) -> Iterator[Tensor]:
        """The norm's input, and the mask of the dropout before the residual add."""
        ctx = self.ctx
        yield Tensor("input", ctx.stream, ctx.plain.bytes, "saved", ("mhc",), self.norm, self.norm_scope)
        yield from hyper_connections.tensors(ctx, self.norm_scope)
        if self.model.hidden_dropout:
            yield Tensor("dropout mask", ctx.stream, 1, scope=self.norm_scope)

    def operations(self) -> Iterator[Operation]:
        """The norm, and the bias, dropout and residual add."""
        ctx, model = self.ctx, self.model
        yield Operation(elementwise(ctx, ctx.stream, 5, 3), ("layernorm",), self.norm_scope)
        yield Operation(elementwise(ctx, ctx.stream, 6 + 3 * bool(model.hidden_dropout) + model.add_bias_linear))
        yield from hyper_connections.operations(ctx, self.norm_scope)

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        """The entries of `model.recompute_modules` that are worth trying, and what each costs."""
        return {}

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        """Its sizes in a local proxy. Each dict is applied, but for the keys that were typed, before the next."""
        yield from ()

    def _graph_mask(self) -> Iterator[Tensor]:
        """Transformer Engine's graphs take an attention mask, whether or not the layer reads it."""
        if self.model.cuda_graph_impl == "transformer_engine":
            yield Tensor("attention mask", self.ctx.tokens * self.model.seq_length, 1, "graph")

    def _graph_output(self) -> Iterator[Tensor]:
        """In a hybrid each layer is a graph of its own, and one graph's output is copied to the next one's input."""
        if self.model.hybrid_layer_pattern is not None and self.ctx.is_graphed("mlp", "moe", "moe_router"):
            yield Tensor("output", self.ctx.stream, self.ctx.plain.bytes, "graph")


def one_for_each_layer(cfg: ConfigContainer, key: str, is_read: object) -> Iterator[Problem]:
    """The problem, if `key` is a list of another length. `is_read` says whether Megatron-Core would stumble on it."""
    if isinstance(entries := cfg.get(key), list) and len(entries) != cfg.model.num_layers:
        message = (
            f"{key} has {len(entries)} entries, but model.num_layers={cfg.model.num_layers}. Give one for each layer."
        )
        yield (PER_LAYER_LIST if is_read else UNREAD_LAYER_LIST).error((key, "model.num_layers"), message)
