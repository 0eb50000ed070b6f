"""Megatron-Core's optimizer and learning-rate schedule."""

from typing import Any

from megatron.core.optimizer import get_megatron_optimizer, get_mup_config_overrides, get_standard_config_overrides
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from perf_recipes.config import ConfigContainer
from perf_recipes.config.batches import BatchSchedule, schedule_counts_samples, schedule_in_samples
from perf_recipes.config.optimizers import uses_muon
from perf_recipes.runtime.backends.base import Backend
from perf_recipes.runtime.megatron_config import optimizer_config
from perf_recipes.runtime.patches.muon_import import import_muon


def build_optimizer(cfg: ConfigContainer, backend: Backend, chunks: list[Any]) -> Any:
    """The optimizer over this rank's model chunks."""
    if uses_muon(cfg):
        import_muon()
    config = optimizer_config(cfg)
    by_group = get_standard_config_overrides(config)
    if (model := chunks[0].config).use_mup:  # the model has scaled its initial weights and its logits already
        by_group |= get_mup_config_overrides(config, model.mup_width_mult, config.optimizer)
    return backend.build_optimizer(
        lambda: get_megatron_optimizer(config, chunks, by_group, use_gloo_process_groups=False)
    )


def optimizer_parts(optimizer: Any) -> list[Any]:
    """The optimizers that hold parameters. Megatron-Core chains them, and sharded Muon is a chain within the chain."""
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [part for link in optimizer.chained_optimizers for part in optimizer_parts(link)]


def has_one_owner(parameter: Any) -> bool:
    """Whether one data-parallel rank holds all of its optimizer state, as under sharded Muon, and the others none."""
    return getattr(parameter, "is_managed_by_layer_wise_optimizer", False)


def build_schedule(cfg: ConfigContainer, optimizer: Any) -> Any:
    """The schedule of learning rate and weight decay. It counts steps, or samples if `schedule_counts_samples`."""
    schedule = cfg.scheduler
    lengths = [schedule.lr_decay_iters, schedule.lr_warmup_iters, schedule.lr_wsd_decay_iters]
    whole_run = cfg.train.train_iters
    if schedule_counts_samples(cfg):
        lengths = [usual if cfg.get(key) is None else cfg.get(key) for key, usual in schedule_in_samples(cfg).items()]
        whole_run = cfg.train.train_samples or BatchSchedule.of(cfg).samples_after(whole_run)
    decay, warmup, final = lengths
    return OptimizerParamScheduler(
        optimizer,
        init_lr=schedule.lr_warmup_init,
        max_lr=cfg.optimizer.lr,
        min_lr=cfg.optimizer.min_lr,
        lr_warmup_steps=warmup,
        lr_decay_steps=decay,
        lr_decay_style=schedule.lr_decay_style,
        start_wd=schedule.start_weight_decay,
        end_wd=schedule.end_weight_decay,
        wd_incr_steps=whole_run,
        wd_incr_style=schedule.weight_decay_incr_style,
        wsd_decay_steps=final,
        lr_wsd_decay_style=schedule.lr_wsd_decay_style,
    )
