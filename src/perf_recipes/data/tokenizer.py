"""A Hugging Face tokenizer, and the token with which it ends a document."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perf_recipes.data import hub
from perf_recipes.errors import ConfigError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_FLAG = "--tokenizer"
Find = Callable[[str], Path | None]


def load(source: str, eod_token: str | None) -> tuple["Tokenizer", int]:
    """From a model's id, a folder or a tokenizer.json."""
    from tokenizers import Tokenizer

    path = Path(source).expanduser()

    def find(name: str) -> Path | None:
        if hub.is_id(source):
            return hub.download(source, name, None, _FLAG)
        found = (path if path.is_dir() else path.parent) / name
        return found if found.is_file() else None

    if not hub.is_id(source) and not path.exists():
        raise ConfigError(f"{_FLAG} {source} does not exist. Give a model's id, its directory or its tokenizer.json.")
    file = path if path.is_file() else find("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(file)) if file else _converted(source)
    except Exception as error:  # Neither library has a class for its errors.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{_FLAG} {source} cannot be loaded ({cause}). Give a model with a tokenizer.json.") from None
    tokenizer.no_truncation()  # A tokenizer saved for inference would cut documents short, and pad them.
    tokenizer.no_padding()
    if eod_token is None:
        return tokenizer, _end_of_text(tokenizer, find, source)
    if (eod := tokenizer.token_to_id(eod_token)) is None:
        raise ConfigError(f"--eod-token {eod_token} is not a token of {source}. {_candidates(tokenizer)}")
    return tokenizer, eod


def _converted(source: str) -> Any:
    """Transformers can build a tokenizer from older files, such as SentencePiece's."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ValueError("it has no tokenizer.json, and Transformers is not installed to convert it") from None
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False).backend_tokenizer
    if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()):  # made from a config.json alone
        raise ValueError("it has no vocabulary")
    return tokenizer


def _end_of_text(tokenizer: "Tokenizer", find: Find, source: str) -> int:
    for name, key in (
        ("tokenizer_config.json", "eos_token"),
        ("special_tokens_map.json", "eos_token"),
        ("config.json", "eos_token_id"),
    ):
        try:
            token = json.loads(file.read_bytes()).get(key) if (file := find(name)) else None
        except ConfigError:  # Offline, a file that the model never had looks like one that is out of reach.
            continue
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            raise ConfigError(f"Cannot read {name} of {source} ({error}). Fix the file, or use --eod-token.") from None
        token = token.get("content") if isinstance(token, dict) else token
        eod = tokenizer.token_to_id(token) if isinstance(token, str) else token
        if isinstance(eod, int) and eod >= 0 and tokenizer.id_to_token(eod) is not None:
            return eod
    raise ConfigError(
        f"Cannot determine the end-of-document token of {source} from the available files. Set --eod-token. "
        f"{_candidates(tokenizer)}"
    )


def _candidates(tokenizer: "Tokenizer") -> str:
    special = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    return f"Its special tokens include {' '.join(special[:8])}" if special else "It has no special tokens."
