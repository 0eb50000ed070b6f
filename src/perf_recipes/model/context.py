"""What every kind of layer needs to know: a rank's share of a microbatch, and the format of each matmul."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from perf_recipes.config import ConfigContainer
from perf_recipes.model.precision import MXFP8, Format, matmul_format, parameter_format, plain_format


def quant_exception(cfg: ConfigContainer, path: str) -> str | None:
    """The precision that `model.quant_recipe` gives a module, if any."""
    return next((name for glob, name in (cfg.model.quant_recipe or {}).items() if fnmatchcase(path, glob)), None)


def excepted_format(cfg: ConfigContainer, path: str, usual: Format) -> Format:
    """The format of a module in a quantized layer: `usual`, unless `model.quant_recipe` makes an exception of it."""
    return {"mxfp8": MXFP8, "bf16": plain_format(cfg), None: usual}[quant_exception(cfg, path)]


class Width(NamedTuple):
    """One side of a matrix."""

    size: int
    key: str
    """The key of the model section that sets it."""
    ranks: int = 1
    """Among how many tensor-parallel ranks it is split."""

    @property
    def local(self) -> float:
        """One rank's part."""
        return self.size / self.ranks


class Matrix(NamedTuple):
    """A linear layer's weight, or that of each routed expert."""

    module: str
    """The end of its path in Megatron-Core's model."""
    outputs: Width
    inputs: Width
    format: Format
    """Of its matmuls."""
    stored: Format
    """Where this is another, the weight is cast once in each step."""
    has_bias: bool = False
    experts: int = 0


class Context:
    """The sizes and switches of one place in the model: the decoder, its BF16 ends, or multi-token prediction."""

    def __init__(self, cfg: ConfigContainer, *, quantized: bool = True, in_mtp: bool = False) -> None:
        model, self.plain = cfg.model, plain_format(cfg)
        self.cfg, self.in_mtp, self.tp = cfg, in_mtp, model.tensor_model_parallel_size
        self.format = matmul_format(cfg) if quantized else self.plain
        self.tokens = cfg.train.micro_batch_size * model.seq_length / model.context_parallel_size
        """Of a microbatch, after context parallelism has split it."""
        self.sp_tokens = self.tokens / self.tp if model.sequence_parallel else self.tokens
        """The same outside the tensor-parallel matmuls, where sequence parallelism splits them again."""
        self.hidden = Width(model.hidden_size, "hidden_size")
        self.stream = self.sp_tokens * model.hidden_size
        """The values in one hidden state."""
        self.streams = model.mhc_num_residual_streams if model.enable_mhc_connections else 1
        self.residual = self.stream * self.streams
        """The values that pass from one layer to the next."""
        modules = ("core_attn",) if model.recompute_modules is None else model.recompute_modules
        self.recomputed = frozenset(modules if model.recompute_granularity == "selective" else ())
        self.offloaded = frozenset(model.offload_modules or () if model.fine_grained_activation_offloading else ())
        self._exceptions, self._stored = model.quant_recipe if quantized else None, parameter_format(cfg)

    def matrix(self, module: str, outputs: Width, inputs: Width, *, bias: bool = False, experts: int = 0) -> Matrix:
        """A weight in this place's format, unless `model.quant_recipe` makes an exception of it."""
        found = self.format
        if self._exceptions:
            found = excepted_format(self.cfg, f"{'mtp' if self.in_mtp else 'decoder'}.layers.0.{module}", found)
        return Matrix(module, outputs, inputs, found, found if found == self._stored else self.plain, bias, experts)

    def is_graphed(self, *scopes: str) -> bool:
        """Whether a per-layer CUDA graph captures any of these entries of `model.cuda_graph_modules`."""
        model = self.cfg.model
        if model.cuda_graph_impl not in ("local", "transformer_engine") or not any(scopes):
            return False
        if self.in_mtp and model.hybrid_layer_pattern is not None:
            return False
        return not model.cuda_graph_modules or any(scope in model.cuda_graph_modules for scope in scopes)

    def norm_parameters(self, width: int) -> int:
        """A scale, and for LayerNorm a shift."""
        return width * (2 if self.cfg.model.normalization == "LayerNorm" else 1)
