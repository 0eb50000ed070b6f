"""Thresholds, with the keys of NVIDIA's Cluster Readiness Engine and the comparisons of its expressions."""

import difflib
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from perf_recipes.errors import ConfigError

GOODPUT, TFLOPS, STEP_TIME = "goodputRatio", "avgTFLOPsPerGPU", "avgStepTimeSec"
TOKENS, PUBLISHED = "tokensPerSecPerGPU", "publishedRatio"
"""The engine lacks these two."""
SPEED_KEYS = (TFLOPS, STEP_TIME, TOKENS, PUBLISHED)
FABRIC_KEYS = ("busBandwidthGBps", "algBandwidthGBps")
KEYS = (GOODPUT, *SPEED_KEYS, *FABRIC_KEYS)
_LONGEST = 1000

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


def parse_thresholds(texts: Iterable[str]) -> dict[str, str]:
    """The expression for each key, from `KEY=value >= 900` or its short form `KEY>=900`. Two for one key both hold."""
    found: dict[str, str] = {}
    for text in texts:
        if short := re.fullmatch(r"\s*(\w+)\s*([<>=!]=.*|[<>].*)", text):
            key, test = short[1], re.sub("^([<>=!]+) *", r"value \1 ", short[2])
        elif full := re.fullmatch(r"\s*(\w+)\s*[=:]\s*(.*)", text):
            key, test = full[1], full[2]
        else:
            message = f"{text!r} is not a threshold. Write it in quotes, like 'avgStepTimeSec<=5'."
            raise ConfigError(message, ["--threshold"])
        found[key] = both(found.get(key), test)
    return found


def both(first: str | None, second: str) -> str:
    """An expression that holds where both do."""
    return f"({first}) && ({second})" if first else second


def problems(thresholds: Mapping[str, str], offered: Collection[str] = KEYS) -> Iterator[str]:
    """Each key that is unknown or not measured, and each expression that cannot be evaluated."""
    choices = f"Choose from {', '.join(offered)}."
    for key, expression in thresholds.items():
        if key not in KEYS:
            hint = "".join(f"Did you mean {one}? " for one in difflib.get_close_matches(key, offered, n=1, cutoff=0.4))
            yield f"There is no metric {key!r}. {hint}{choices}"
        elif key not in offered:
            yield f"This run does not measure {key}, so its threshold could not fail. {choices}"
        try:
            holds(expression, 0.0)
        except ConfigError as error:
            yield f"{key}: {error}"


def on_reciprocal(expression: str, product: float) -> str:
    """The same test of `product / value`, as a step time is of a rate. Both are above 0."""

    def turned(found: re.Match[str]) -> str:
        relation = found[1].translate(str.maketrans("<>", "><")) if found[1] else found[4]
        bound = float(found[2] or found[3])
        return f"value {relation} {product / bound if bound > 0 else 1e30:#.9g}"

    return _COMPARISON.sub(turned, expression)


def holds(expression: str, value: float) -> bool:
    """Evaluate comparisons of `value` with numbers, joined by `&&`, `||` and brackets."""
    if len(expression) > _LONGEST:
        raise ConfigError(f"A threshold may have {_LONGEST:,} characters at most. Shorten it.", ["--threshold"])

    def truth(found: re.Match[str]) -> str:
        sides = (value, float(found[2])) if found[1] else (float(found[3]), value)
        return "T" if _RELATIONS[found[1] or found[4]](*sides) else "F"

    rest, before = _COMPARISON.sub(truth, re.sub("[TF]", "?", expression)).replace(" ", ""), ""
    while rest != before:
        before = rest
        for pattern, reduce in _REDUCTIONS:
            rest = pattern.sub(reduce, rest)
    if rest not in ("T", "F"):
        raise ConfigError(
            f"{expression!r} is not a comparison of `value` with a number. Write it like 'value >= 500'.",
            ["--threshold"],
        )
    return rest == "T"
