"""What counts as a secret. Whatever prints, stores or launches asks here."""

import re
from typing import Any

MASK = "***"
_NAME = re.compile(
    r"(?:^|[_.-])(?:(?:API|AUTH|ACCESS)?(?:TOKEN|KEY)|CREDENTIALS?|AUTH(?:ORIZATION)?|PASS|PAT)(?:$|[_.-](?:ID$|\d+$))"
    r"|TOKEN$|(?P<always>SECRET|PASSW(?:OR)?D|PASSPHRASE)",
    re.IGNORECASE,
)
_OF_A_FILE = re.compile(r"(?:_PATH|_FILE|_DIR|_CREDENTIALS)$", re.IGNORECASE)
_IN_URL = re.compile(r"(?i:(?<=http://)|(?<=https://))[^\s/]{1,2000}(?=@)|(?<=://)[^\s/:]{0,200}:[^\s/]{1,2000}(?=@)")
_ASSIGNED = re.compile(r"(?<![\w.-])([\w.-]{3,80})=([^\s,&'\"]+)")


def is_secret(name: str, value: object) -> bool:
    """By its name, unless the value is only a switch, a number or the path of a file that holds the secret."""
    text = str(value)
    if not (found := _NAME.search(name)) or text.lower() in ("", "0", "1", "true", "false", "none", MASK):
        return False
    if _OF_A_FILE.search(name) and text.startswith(("/", "~", ".")):
        return False
    return bool(found["always"]) or not text.isdecimal()


def holds_secret(name: str, value: object) -> bool:
    """Whether it is one, or is a URL with a password or token in it."""
    return is_secret(name, value) or bool(_IN_URL.search(str(value)))


def masked(value: Any, name: str = "") -> Any:
    """Text, or plain data at any depth, with `MASK` for each secret. `name` is that of the variable that has it."""
    if isinstance(value, dict):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, name) for item in value]
    variable = name.removeprefix("env_vars.")
    if isinstance(value, str | int) and (variable != name or name.isupper()) and is_secret(variable, value):
        return MASK
    if not isinstance(value, str) or not ("@" in value or "=" in value):
        return value
    return _ASSIGNED.sub(_mask_assigned, _IN_URL.sub(MASK, value))


def _mask_assigned(found: re.Match[str]) -> str:
    name = found[1].removeprefix("env_vars.")
    # A message may spell out --secret NAME=SECRET:KEY, which names a secret and does not hold one.
    return f"{found[1]}={MASK}" if is_secret(name, found[2]) and ":" not in found[2] else found[0]
