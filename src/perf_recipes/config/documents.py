"""Where documents end, for the masks that keep those of one sequence apart."""

from perf_recipes.config.container import ConfigContainer

ATTENTION, POSITIONS, LOSS = MASKS = (
    "dataset.reset_attention_mask",
    "dataset.reset_position_ids",
    "dataset.eod_mask_loss",
)
EOD_ID = "tokenizer.eod_id"


def masks(cfg: ConfigContainer) -> list[str]:
    """The keys that are on."""
    return [key for key in MASKS if cfg.get(key)]
