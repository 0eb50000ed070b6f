"""The tokenizer's files that go with an exported model."""

from pathlib import Path

from perf_recipes.errors import ConfigError
from perf_recipes.runtime.hugging_face import hub

_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_OTHERS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja"]


def tokenizer_files(source: str) -> list[Path]:
    """Those of a folder, of a Hub model, or beside a `tokenizer.json`."""
    path = Path(source).expanduser()
    beside = path.is_file() and path.name in _VOCABULARIES
    folder = path.parent if beside else hub.fetch(source, _VOCABULARIES + _OTHERS)
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        raise ConfigError(f"the directory has none of {', '.join(_VOCABULARIES)}. Give a tokenizer's directory or id.")
    return [folder / name for name in _VOCABULARIES + _OTHERS if (folder / name).is_file()]


def special_ids(files: list[Path]) -> dict[str, int | None]:
    """For `config.json`, where each class would otherwise assume the ids of its own published tokenizer."""
    wanted = ("tokenizer.json", "tokenizer_config.json")
    settings = {key: value for file in files if file.name in wanted for key, value in hub.read_json(file).items()}
    ids = {token["content"]: int(number) for number, token in settings.get("added_tokens_decoder", {}).items()}
    ids |= {token["content"]: token["id"] for token in settings.get("added_tokens", [])}
    tokens = {f"{kind}_token_id": settings.get(f"{kind}_token") for kind in ("bos", "eos")}
    found = {name: ids.get(token["content"] if isinstance(token, dict) else token) for name, token in tokens.items()}
    return found | {"pad_token_id": None}


def token_count(files: list[Path]) -> int:
    """How many tokens a `tokenizer.json` among the files has, or 0."""
    settings = next((hub.read_json(file) for file in files if file.name == "tokenizer.json"), {})
    added = [token["id"] + 1 for token in settings.get("added_tokens", [])]
    return int(max([len(settings.get("model", {}).get("vocab", ())), *added]))
