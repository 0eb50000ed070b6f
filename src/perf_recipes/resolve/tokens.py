"""What follows from the data's tokenizer and from the sequence length."""

from pathlib import Path

from perf_recipes.config import ConfigContainer
from perf_recipes.data.record import Record, records
from perf_recipes.resolve.resolution import Resolution

CONTEXT = "model.max_position_embeddings"
_TYPE, _MODEL = "tokenizer.tokenizer_type", "tokenizer.tokenizer_model"


def data_record(cfg: ConfigContainer) -> tuple[str, Record] | None:
    """The prefix and record that stand for the run's data, if `data prepare` made any of it."""
    return next(iter(records(cfg.dataset.paths).items()), None) if cfg.dataset.kind == "indexed" else None


def follow_tokenizer(resolution: Resolution) -> None:
    """Prepared data decides the tokenizer, and the vocabulary of new weights. Otherwise `--hf-model` names one."""
    cfg, source = resolution.config, resolution.hf_model
    named = resolution.is_typed(_TYPE) or resolution.is_typed(_MODEL)
    if not (found := data_record(cfg)):
        if source and not named and cfg.dataset.kind != "text" and not Path(source).expanduser().is_file():
            for key, value in ((_TYPE, "HuggingFaceTokenizer"), (_MODEL, source)):
                resolution.adapt(key, value, "follows --hf-model, for the export")
        return
    if resolution.saved and not resolution.changed("dataset.paths"):
        return
    prefix, record = found
    why = f"{prefix} was tokenized with {record.vocabulary.tokenizer}"
    for key in () if named else (_TYPE, _MODEL):
        resolution.adapt(key, None, why)
    if not cfg.checkpoint.pretrained_checkpoint:
        resolution.adapt("model.vocab_size", record.vocabulary.size, why)


def follow_sequence(resolution: Resolution) -> None:
    """A model's context is at least as long as the sequences that it trains on."""
    model = resolution.config.model
    if (model.max_position_embeddings or model.seq_length) < model.seq_length:
        resolution.adapt(CONTEXT, model.seq_length, "follows model.seq_length")
