"""`--hf-model`: a Hugging Face model's architecture, under a recipe's tuning."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP, EP, TP
from perf_recipes.config.hf_architectures import Values, architecture, family_of
from perf_recipes.data import hub
from perf_recipes.errors import ConfigError
from perf_recipes.resolve.resolution import Resolution

_FLAG = "--hf-model"
_REVISION = "model.hf_model_revision"


def read_architecture(source: str, revision: str | None) -> tuple[str, Values]:
    """The model's family, and the fields of the `model` section that it decides."""
    path = _config_file(source, revision)
    with _naming(source):
        document = hub.read_json(path)
        family, values = architecture(document)
        values |= {"max_position_embeddings": document.get("max_position_embeddings")}
        ConfigContainer().model.update(**values)  # only to check them
    return family, values | {"hf_model_id": source, "hf_model_revision": revision}


def revision_of(cfg: ConfigContainer, source: str) -> str | None:
    """`--hf-revision` is that of the architecture's model."""
    return cfg.model.hf_model_revision if source == cfg.model.hf_model_id else None


def take_architecture(resolution: Resolution, source: str) -> None:
    """Replace the recipe's architecture. It counts as inherited, so overrides and proxies change it in turn."""
    cfg = resolution.config
    family, values = read_architecture(source, cfg.get(_REVISION) if resolution.is_typed(_REVISION) else None)
    if family != family_of(cfg):
        with _naming(source):
            raise ConfigError(
                f"it is a {family} model, and the recipe is tuned for {family_of(cfg)}. Choose a {family} recipe, or "
                "name none."
            )
    for name, value in values.items():
        resolution.adapt(f"model.{name}", value, f"from the config.json of {source}")
    for ranks, count in ((EP, "model.num_moe_experts"), (TP, "model.num_attention_heads")):
        resolution.adapt(ranks, math.gcd(cfg.get(ranks), cfg.get(count) or 0), f"must divide {count}")
    if cfg.model.window_size and cfg.get(CP) > 1:
        method = "all_gather" if cfg.model.num_query_groups % (cfg.get(TP) * cfg.get(CP)) else "a2a"
        resolution.adapt("model.cp_comm_type", method, "a ring does not support sliding windows")


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{_FLAG} {source}: {error}", [_FLAG, *error.keys]) from None


def _config_file(source: str, revision: str | None) -> Path:
    path = Path(source).expanduser()
    if hub.is_id(source):
        return _download(source, revision)
    if revision is not None:
        raise ConfigError(f"{source} is on this machine, so it has no revision. Leave out --hf-revision.", [_REVISION])
    return path if path.is_file() else path / "config.json"


@functools.cache
def _download(repository: str, revision: str | None) -> Path:
    if (path := hub.download(repository, "config.json", revision, _FLAG)) is None:
        raise ConfigError(
            f"{_FLAG} {repository}: it has no config.json. Give a model in Transformers' format.", [_FLAG]
        )
    return path
