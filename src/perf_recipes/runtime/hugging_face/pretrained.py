"""`--pretrained_checkpoint`: start from a Hugging Face model's weights."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from perf_recipes.config import ConfigContainer, padded_vocab_size
from perf_recipes.data import hub
from perf_recipes.errors import ConfigError
from perf_recipes.resolve.hf_model import revision_of
from perf_recipes.runtime import machine
from perf_recipes.runtime.hugging_face import tensor_files
from perf_recipes.runtime.hugging_face.description import differences
from perf_recipes.runtime.hugging_face.links import Link, links, published_name
from perf_recipes.runtime.hugging_face.tensor_files import TensorFiles

_KEY = "checkpoint.pretrained_checkpoint"


def check_pretrained(cfg: ConfigContainer) -> None:
    """Raise `ConfigError` unless the weights suit the config. It downloads a Hub model, and does not load torch."""
    with _named(cfg):
        _opened(cfg)


def load_pretrained(cfg: ConfigContainer, chunks: Sequence[Any]) -> list[str]:
    """Fill this rank's shards, and return lines for the log. Without FSDP, the optimizer must then reload its copy."""
    from perf_recipes.runtime.hugging_face.filling import fill

    with _named(cfg):
        files, by_name = _opened(cfg)
        for chunk in chunks:
            fill(chunk, files, by_name)
    lines = [f"weights: {len(by_name):,} tensors from {cfg.get(_KEY)}"]
    if padding := padded_vocab_size(cfg) - cfg.model.vocab_size:
        lines.append(f"the {padding} rows that pad the vocabulary start at zero")
    if cfg.model.mtp_num_layers:
        lines.append("multi-token prediction layers are not imported, and start from random weights")
    return lines


@contextlib.contextmanager
def _named(cfg: ConfigContainer) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"--pretrained_checkpoint {cfg.get(_KEY)}: {error}", [_KEY, *error.keys]) from None


def _opened(cfg: ConfigContainer) -> tuple[TensorFiles, dict[str, list[Link]]]:
    source = cfg.get(_KEY)
    if not machine.installed("safetensors"):
        raise ConfigError(
            "reading Hugging Face weights requires safetensors. Install this package with its [train] extra."
        )
    revision = revision_of(cfg, source)
    document = hub.read_json(hub.fetch(source, ["config.json"], revision) / "config.json")
    if found := differences(cfg, document):
        raise ConfigError(
            f"the checkpoint's architecture differs: {'; '.join(found.values())}. Load it with --hf-model {source} on "
            "a recipe of its family, without a proxy or overrides of these keys.",
            found,
        )
    quantized = tensor_files.quantization(document)
    files = TensorFiles(
        hub.fetch(source, ["model*.safetensors", tensor_files.INDEX], revision),
        quantized,
        functools.partial(published_name, cfg),
    )
    by_name = links(cfg)
    if missing := [name for name in by_name if name not in files.shapes]:
        raise ConfigError(f"the checkpoint is missing {_some(missing)}. Use a complete causal language model.")
    if unused := [name for name in files.shapes if name not in by_name and not _is_spare(cfg, name)]:
        raise ConfigError(
            f"the checkpoint has tensors that this architecture does not use: {_some(unused)}. Choose another model."
        )
    return files, by_name


def _is_spare(cfg: ConfigContainer, name: str) -> bool:
    """Multi-token prediction, a second copy of tied embeddings, or a table that is computed."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    beyond = cfg.model.multi_latent_attention and layer is not None and int(layer[1]) >= cfg.model.num_layers
    return beyond or name.startswith("mtp.") or name in ("lm_head.weight", "head.weight") or name.endswith(".inv_freq")


def _some(names: Collection[str]) -> str:
    return ", ".join([*names][:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
