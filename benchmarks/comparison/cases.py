"""How much of a recipe is traced."""

from dataclasses import dataclass
from typing import Any, Literal

from perf_recipes.config import ConfigContainer, data_parallel_size
from perf_recipes.config.layers import decoder_symbols, pattern_units
from perf_recipes.rehearsal import sampling
from perf_recipes.resolve import resolve

type Depth = Literal["full", "shallow", "configs"]

LOOP_KEYS = (
    *("train.train_iters", "train.global_batch_size", "train.micro_batch_size", "model.seq_length", "rng.seed"),
    *("train.manual_gc", "train.manual_gc_interval", "logger.log_interval", "dist.distributed_timeout_minutes"),
    "rerun_state_machine.check_for_nan_in_loss",
)
"""Settings that only the loop reads, and so are in none of Megatron-Core's objects."""


@dataclass(frozen=True, slots=True)
class Case:
    """A recipe, and what both loops change in it to make it short."""

    recipe: str
    cfg: ConfigContainer
    changes: dict[str, Any]
    steps: int

    @property
    def ranks(self) -> list[int]:
        """The first and the last of a pipeline. Ranks of one stage do the same work."""
        piped = self.cfg.model.pipeline_model_parallel_size > 1
        return [0, self.cfg.target.num_gpus - 1] if piped and self.steps else [0]

    def shortened(self) -> ConfigContainer:
        cfg = self.cfg.copy()
        for key, value in self.changes.items():
            cfg.set(key, value)
        return cfg


def case(recipe: str, depth: Depth) -> Case:
    """With "configs", the whole model is built and no step is taken."""
    whole = resolve([recipe], environ={}).config
    cfg = resolve([recipe, *_few_layers(whole)], environ={}).config if depth == "shallow" else whole.copy()
    microbatches = sampling.microbatch_counts(cfg)[-1]  # which fill the pipeline, and then some
    cfg.train.global_batch_size = microbatches * cfg.train.micro_batch_size * data_parallel_size(cfg)
    if depth != "configs":
        cfg.model.cuda_graph_warmup_steps = sampling.least_warmup_steps(cfg)
    cfg.train.train_iters = sampling.steps_to_settle(cfg) + 1
    return Case(recipe, whole, changes_from(whole, cfg), 0 if depth == "configs" else cfg.train.train_iters)


def changes_from(whole: ConfigContainer, cfg: ConfigContainer) -> dict[str, Any]:
    before = whole.flat(aliases=False)
    return {key: value for key, value in cfg.flat(aliases=False).items() if value != before.get(key)}


def one_of_each(symbols: str) -> str:
    """A hybrid's kinds of layer."""
    return "".join(kind for kind in (*"ME-*", "WE", "CE", "HE") if kind in pattern_units(symbols))


def _few_layers(cfg: ConfigContainer) -> list[str]:
    """Overrides that keep the parallel sizes and each kind of layer, in at most two chunks on a rank."""
    model, symbols = cfg.model, decoder_symbols(cfg)
    chunks = min(model.virtual_pipeline_model_parallel_size or 1, 2)
    stages = model.pipeline_model_parallel_size * chunks
    words = ["-vp", str(chunks)] * (chunks > 1)
    if model.hybrid_layer_pattern is not None:
        kinds = one_of_each(symbols)
        words.append(f'''model.hybrid_layer_pattern="{"|".join([kinds] * stages)}"''')
    else:
        layers = min(max(stages * (3 - chunks), 2), model.num_layers)
        words += ["--num_layers", str(layers)] + ["--first_k_dense_replace", "1"] * ({"E", "-"} <= set(symbols))
    counts = ("model.cpu_offloading_num_layers", "model.recompute_num_layers", "model.num_layers_at_end_in_bf16")
    counts += ("model.moe_num_hash_layers",)
    return words + [f"{key}=1" for key in counts if (cfg.get(key) or 0) > 1]
