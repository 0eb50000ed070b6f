"""The config under other sizes, with the inherited settings following them as `resolve` would have it."""

import math

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import TP, VP
from perf_recipes.errors import ConfigError
from perf_recipes.plan.space import BATCH, Changes, Sizes, Space
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.shape import WEIGHT_SHARDS
from perf_recipes.resolve.stages import derive_again

_TP_OVERLAP = "comm_overlap.tp_comm_overlap"
_SHAPE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "seq_length"),
    *("vocab_size", "num_moe_experts", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"),
    *("mamba_num_heads", "mamba_num_groups"),
)
"""What a proxy fits to its layout. Candidates must all be one model."""


class Variants:
    """Resolving is slow, so the search does it once for each kind of layout, and writes sizes into the result."""

    def __init__(self, space: Space, batch: int) -> None:
        self.resolution, self.batch = space.resolution, batch
        self._resolved: dict[tuple[object, ...], ConfigContainer] = {}

    def config(self, sizes: Sizes, chunks: int, recompute: Changes) -> ConfigContainer:
        """Valid until the next call. The layers are not yet cut into these stages."""
        changes = sizes.changes() | {VP: chunks if chunks > 1 else None} | self._shards(sizes)
        kind = sizes.tp > 1, sizes.ep > 1, sizes.pp > 1, chunks > 1, repr(recompute)
        if kind not in self._resolved:
            typed = changes | {BATCH: self.batch} | recompute | self.extras(sizes)
            self._resolved[kind] = self.resolve(typed)[0].config
        cfg = self._resolved[kind]
        for key, value in changes.items():
            if cfg.get(key) != value:
                cfg.set(key, value)
        return cfg

    def extras(self, sizes: Sizes) -> Changes:
        """What must be typed beside the sizes."""
        return self._overlap(sizes) | self._shards(sizes)

    def _shards(self, sizes: Sizes) -> Changes:
        """Where the recipe's weight shards do not divide the GPUs, as many of them as do."""
        cfg = self.resolution.config
        shards, gpus = cfg.get(WEIGHT_SHARDS), cfg.target.num_gpus
        if not shards or gpus % shards == 0 or self.resolution.is_typed(WEIGHT_SHARDS):
            return {}
        return {WEIGHT_SHARDS: math.gcd(shards, gpus // (sizes.tp * sizes.cp * sizes.pp)) * sizes.tp}

    def _overlap(self, sizes: Sizes) -> Changes:
        """A dense recipe without tensor parallelism has no view on hiding its traffic, which those with it do."""
        cfg, recipe = self.resolution.config, self.resolution.original
        is_plain = not (cfg.model.num_moe_experts or cfg.model.is_hybrid_model or cfg.mixed_precision.fp4)
        is_free = not any(map(self.resolution.is_typed, (_TP_OVERLAP, "model.sequence_parallel")))
        can_run = cfg.target.backend != "portable" and not cfg.get("model.deterministic_mode")
        is_new = recipe.get(TP) == 1 < sizes.tp and not cfg.ddp.use_megatron_fsdp
        return {_TP_OVERLAP: True} if is_new and is_plain and is_free and can_run else {}

    def resolve(self, changes: Changes) -> tuple[Resolution, Changes]:
        """The command line with `changes` typed after it; and those changes, with any that keep the model's shape."""
        own = self.resolution.config
        while True:
            again = derive_again(self.resolution, changes)
            if again is None:
                raise ConfigError(
                    "tune requires the Resolution that perf_recipes.resolve returns. Resolve the config first."
                )
            keys = [f"model.{name}" for name in _SHAPE]
            moved = {key: own.get(key) for key in keys if again.config.get(key) != own.get(key) and key not in changes}
            if not moved:
                return again, changes
            changes = changes | moved
