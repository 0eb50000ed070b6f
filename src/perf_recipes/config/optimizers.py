"""Which optimizer a config asks for, whichever of Megatron's spellings it uses."""

from perf_recipes.config.container import ConfigContainer

LAYER_WISE = "optimizer.use_layer_wise_distributed_optimizer"


def optimizer_name(cfg: ConfigContainer) -> str:
    """adam, sgd or muon."""
    return cfg.optimizer.optimizer.removeprefix("dist_")


def uses_muon(cfg: ConfigContainer) -> bool:
    """Whether Muon updates the layers' matrices. Adam then updates the other parameters."""
    return optimizer_name(cfg) == "muon"


def is_layer_wise(cfg: ConfigContainer) -> bool:
    """Whether Muon is sharded, which gives each whole matrix to one data-parallel rank."""
    optimizer = cfg.optimizer
    return uses_muon(cfg) and (
        optimizer.optimizer == "dist_muon" or optimizer.use_distributed_optimizer or cfg.get(LAYER_WISE)
    )


def is_sharded(cfg: ConfigContainer) -> bool:
    """Whether data-parallel ranks share out the optimizer's state, and gather the weights after each step."""
    return cfg.optimizer.use_distributed_optimizer or cfg.ddp.use_megatron_fsdp or is_layer_wise(cfg)
