"""Lengths of time, as people, Slurm and Kubernetes write them."""

import re

from perf_recipes.errors import ConfigError


def seconds(text: str, flag: str) -> int:
    """Read `90m`, `1h30m` or `2d`, or one of Slurm's forms: `MINUTES`, `HH:MM:SS` and `D-HH:MM:SS`."""
    found = (
        re.fullmatch(r"(?:(\d{1,4})d)?(?:(\d{1,6})h)?(?:(\d{1,7})m)?(?:(\d{1,9})s)?", text, re.ASCII)
        or re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6}):(\d\d):(\d\d)", text, re.ASCII)
        or re.fullmatch(r"()()(\d{1,7})()", text, re.ASCII)
    )
    days, hours, minutes, rest = (int(part or 0) for part in (found.groups() if found else "0000"))
    if not (total := ((days * 24 + hours) * 60 + minutes) * 60 + rest):
        raise ConfigError(f"{flag} {text!r} is not a valid duration. Write it like 90m, 4h or 04:00:00.", [flag])
    return total


def for_slurm(total: int) -> str:
    """`HH:MM:SS`."""
    return f"{total // 3600:02}:{total // 60 % 60:02}:{total % 60:02}"


def for_go(total: int) -> str:
    """`1h30m`. Go has no unit for days."""
    parts = {"h": total // 3600, "m": total // 60 % 60, "s": total % 60}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count) or "0s"
