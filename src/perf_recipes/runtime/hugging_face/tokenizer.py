"""The tokenizer's files that go with an exported model."""

import json
from pathlib import Path
from typing import Any

from perf_recipes.data import hub
from perf_recipes.data.record import local_vocabulary
from perf_recipes.errors import ConfigError

WHOLE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_VOCABULARIES = [WHOLE, "tokenizer.model", "vocab.json"]
_OTHERS = [SETTINGS, "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja"]

Files = dict[str, Path]
"""By the name that Transformers looks for."""


def files_in(folder: Path) -> Files:
    return {name: folder / name for name in _VOCABULARIES + _OTHERS if (folder / name).is_file()}


def tokenizer_files(source: str, revision: str | None = None) -> Files:
    """Those of a folder, of a Hub model, or beside a `tokenizer.json`, which may have another name."""
    path = Path(source).expanduser()
    if path.is_file() and path.name not in _VOCABULARIES and local_vocabulary(path):
        return {WHOLE: path}
    beside = path.is_file() and path.name in _VOCABULARIES
    files = files_in(path.parent if beside else hub.fetch(source, _VOCABULARIES + _OTHERS, revision))
    if not files.keys() & _VOCABULARIES:
        raise ConfigError(f"the directory has none of {', '.join(_VOCABULARIES)}. Give a tokenizer's directory or id.")
    return files


def special_ids(files: Files) -> dict[str, int | None]:
    """For `config.json`, where each class would otherwise assume the ids of its own published tokenizer."""
    settings, ids = _settings(files)
    tokens = {f"{kind}_token_id": settings.get(f"{kind}_token") for kind in ("bos", "eos")}
    found = {name: ids.get(token["content"] if isinstance(token, dict) else token) for name, token in tokens.items()}
    return dict.fromkeys(SPECIAL_IDS) | found


def completed_settings(files: Files, special: dict[str, Any]) -> str | None:
    """The text of `tokenizer_config.json`, if the tokenizer's own names no class, as GPT-2's does not.

    Transformers would take the class from the model's type, and that class may split text differently.
    """
    own = hub.read_json(files[SETTINGS]) if SETTINGS in files else {}
    if WHOLE not in files or own.get("tokenizer_class"):
        return None
    ids = _settings(files)[1]
    tokens = {name.removesuffix("_id"): token for name in SPECIAL_IDS for token in ids if ids[token] == special[name]}
    return json.dumps(tokens | own | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2) + "\n"


def _settings(files: Files) -> tuple[dict[str, Any], dict[Any, int]]:
    """The two main files as one, and the id of each added token."""
    settings = {k: v for name in (WHOLE, SETTINGS) if name in files for k, v in hub.read_json(files[name]).items()}
    ids = {token["content"]: int(number) for number, token in settings.get("added_tokens_decoder", {}).items()}
    return settings, ids | {token["content"]: token["id"] for token in settings.get("added_tokens", [])}
