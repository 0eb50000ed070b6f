"""Thresholds, with the keys of NVIDIA's Cluster Readiness Engine and the comparisons of its expressions."""

import difflib
import operator
import re
from collections.abc import Mapping

from perf_recipes.errors import ConfigError

TRAINING_KEYS = ("goodputRatio", "avgTFLOPsPerGPU", "avgStepTimeSec")
FABRIC_KEYS = ("busBandwidthGBps", "algBandwidthGBps")

_RELATIONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_NUMBER, _RELATION = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?", f" *({'|'.join(_RELATIONS)}) *"
_COMPARISON = re.compile(rf"value{_RELATION}({_NUMBER})|({_NUMBER}){_RELATION}value", re.ASCII)
_REDUCTIONS = (
    (re.compile(r"\(([TF])\)"), lambda found: found[1]),
    (re.compile(r"([TF])&&([TF])"), lambda found: "T" if found[1] == found[2] == "T" else "F"),
    (re.compile(r"(?<!&)([TF])\|\|([TF])(?!&)"), lambda found: "T" if "T" in found[0] else "F"),
)


def parse_threshold(text: str) -> tuple[str, str]:
    """The key and expression of `KEY=value >= 900`, or of its short form `KEY>=900`."""
    if found := re.fullmatch(r"\s*(\w+)\s*[=:](?!=)\s*(.*value.*)", text):
        return found[1], found[2]
    if found := re.fullmatch(r"\s*(\w+)\s*([<>=!]=.*|[<>].*)", text):
        return found[1], f"value {found[2]}"
    raise ConfigError(f"{text!r} is not a threshold. Write it in quotes, like 'avgStepTimeSec<=5'.", ["--threshold"])


def check_thresholds(thresholds: Mapping[str, str]) -> None:
    """Raise `ConfigError` for an unknown key, or an expression that cannot be evaluated."""
    keys = TRAINING_KEYS + FABRIC_KEYS
    for key, expression in thresholds.items():
        if key not in keys:
            hint = "".join(f"Did you mean {near}? " for near in difflib.get_close_matches(key, keys, n=1, cutoff=0.4))
            raise ConfigError(f"There is no metric {key!r}. {hint}Choose from {', '.join(keys)}.", ["--threshold"])
        holds(expression, 0.0)


def holds(expression: str, value: float) -> bool:
    """Evaluate comparisons of `value` with numbers, joined by `&&`, `||` and brackets."""

    def truth(found: re.Match[str]) -> str:
        sides = (value, float(found[2])) if found[1] else (float(found[3]), value)
        return "T" if _RELATIONS[found[1] or found[4]](*sides) else "F"

    rest, before = _COMPARISON.sub(truth, re.sub("[TF]", "?", expression)).replace(" ", ""), ""
    while rest != before:
        before = rest
        for pattern, reduce in _REDUCTIONS:
            rest = pattern.sub(reduce, rest)
    if rest not in ("T", "F"):
        raise ConfigError(f"{expression!r} is not a test of the value. Write it like 'value >= 500'.", ["--threshold"])
    return rest == "T"
