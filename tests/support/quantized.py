"""Tiny models that train under `--quantize`."""

from perf_recipes.config.precisions import precision_fields
from perf_recipes.resolve import resolve
from support import tiny
from support.runs import trainer


def quantized(family, precision, ranks=1, **model):
    cfg = tiny.FAMILIES[family]()
    kept = {"fp8", "fp8_recipe", "fp4"}
    cfg.mixed_precision.update(**{key: value for key, value in precision_fields(precision).items() if key in kept})
    cfg.target.update(quantize=precision != "bf16", num_gpus=ranks, gpus_per_node=ranks)
    cfg.model.update(**model)
    return resolve(cfg).config


def delayed_state(ranks, cfg):
    with trainer(cfg, "cpu", ranks) as started:
        started.step()
        return {name: value.tolist() for name, value in started.duties.state().items()}
