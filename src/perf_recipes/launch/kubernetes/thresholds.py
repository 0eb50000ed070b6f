"""A WorkloadRun's thresholds. A wrong one fails the run when it is over, and one with no measurement always passes."""

import difflib
import re
from collections.abc import Iterator

from perf_recipes.launch.kubernetes.text import Manifest

_MEASURED_BY = {
    **dict.fromkeys(("goodputRatio", "avgTFLOPsPerGPU", "avgStepTimeSec"), "goodputMeasurement"),
    **dict.fromkeys(("busBandwidthGBps", "algBandwidthGBps"), "bandwidthMeasurement"),
}
_NUMBER, _RELATION = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?", r" *(?:[<>]=?|[=!]=) *"
_COMPARISON = re.compile(rf"value{_RELATION}{_NUMBER}|{_NUMBER}{_RELATION}value", re.ASCII)


def threshold_problems(spec: Manifest) -> Iterator[str]:
    """Of CEL, only comparisons of `value` with numbers are accepted, joined by `&&`, `||` and brackets."""
    offered = [key for key, measurement in _MEASURED_BY.items() if spec.get(measurement)]
    for key, expression in (spec.get("thresholds") or {}).items():
        if key not in _MEASURED_BY:
            nearest = difflib.get_close_matches(key, offered, n=1, cutoff=0.4)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(offered)}."
            yield f"There is no metric {key!r} to hold to a threshold. {hint}"
        elif key not in offered:
            yield f"This run does not measure {key}, so its threshold could not fail. Choose from {', '.join(offered)}."
        if not _is_test(expression):
            yield f"The threshold {expression!r} of {key} is not a test of the value. Write it like 'value >= 500'."


def _is_test(expression: str) -> bool:
    rest, changes = _COMPARISON.sub("\0", expression.replace("\0", "?")).replace(" ", ""), 1
    while changes:
        rest, changes = re.subn(r"\(\x00\)|\x00(?:&&|\|\|)\x00", "\0", rest)
    return rest == "\0"
