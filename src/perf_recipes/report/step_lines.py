"""The step lines of Megatron and its forks, and the times that their logs carry."""

import datetime
import math
import re
from dataclasses import dataclass

HEAD = re.compile(r"iteration\s+(\d{1,12})\s*/\s*(\d{1,12})\s*\|", re.ASCII)
SWIFT = re.compile(r"""['"](?:iteration|global_step/max_steps)['"]: ['"](\d{1,12})/(\d{1,12})['"]""", re.ASCII)
STAMP = re.compile(r"\[(\d{4}-?\d\d-?\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)\]\s*", re.ASCII)
_PAIR = re.compile(r"""['"]([^'"]{1,80})['"]: ['"]?([^,'"}]*)""")
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}


@dataclass(slots=True)
class StepLine:
    """A field that the line lacks is `None`."""

    step: int
    total: int
    seconds: float | None
    loss: float | None
    norm: float | None
    tflops: float | None
    batch: str | None
    skipped: int
    loss_scaled: bool
    not_finite: str | None
    """The field that shows a NaN."""
    since_s: float | None = None
    """Where `seconds` is the mean of all the launch's steps so far, as in ms-swift: the time that they took."""
    consumed: int | None = None
    """Samples, in the whole run."""


def parse_megatron(step: int, total: int, text: str) -> StepLine:
    """Read what follows the head. Spaces count for nothing, since wrapping adds and drops them.

    A field counts only when its closing bar is there, so a line that was cut short gives no shortened number.
    """
    pairs = (field.partition(":") for field in "".join(text.split()).split("|")[-2::-1])
    fields = {key: value for key, _, value in pairs}
    seconds = _number(fields.get("elapsedtimeperiteration(s)"))
    if (milliseconds := _number(fields.get("elapsedtimeperiteration(ms)"))) is not None:
        seconds = milliseconds / 1000
    line = _step_line(step, total, seconds, fields)
    line.consumed = _count(fields.get("consumedsamples")) or None
    return line


def parse_swift(step: int, total: int, text: str) -> StepLine:
    """A dictionary on one line. Those of evaluations have neither a loss nor a time."""
    fields = dict(_PAIR.findall(text))
    seconds = _number(fields.get("train_speed(s/it)")) or 1 / (_number(fields.get("train_speed(iter/s)")) or math.inf)
    line = _step_line(step, total, seconds if "loss" in fields else None, fields)
    parts = re.findall(r"(\d{1,9}) ?([dhms])", fields.get("elapsed_time", ""))
    line.since_s = sum(int(count) * _SECONDS_IN[unit] for count, unit in parts) if parts else seconds * step
    return line


def _step_line(step: int, total: int, seconds: float | None, fields: dict[str, str]) -> StepLine:
    loss = _number(fields.get("lmloss") or fields.get("lm_loss") or fields.get("loss"))
    tflops = _number(
        fields.get("throughputperGPU(TFLOP/s/GPU)") or fields.get("computeperGPU(TFLOP/s/GPU)") or fields.get("TFLOPs")
    )
    norm = _number(fields.get("gradnorm") or fields.get("grad_norm"))
    skipped, loss_scaled = _count(fields.get("numberofskippediterations")), (_number(fields.get("lossscale")) or 0) > 1
    others = (name for name, value in fields.items() if "loss" in name and value.lower().lstrip("+-") in ("nan", "inf"))
    not_finite = None
    if loss is not None and not math.isfinite(loss):
        not_finite, loss = f"the loss is {loss}", None
    elif name := next(others, None):
        not_finite = f"{name[:80]} is {fields[name].lower()}"
    elif norm is not None and not math.isfinite(norm) and not (skipped and loss_scaled):
        not_finite = f"the gradient norm is {norm}"
    elif count := _count(fields.get("numberofnaniterations")):
        not_finite = f"the number of NaN iterations is {count}"
    seconds = seconds if seconds and 1e-9 < seconds < 1e9 else None
    tflops = tflops if tflops and 0 < tflops < 1e12 else None
    batch = fields.get("globalbatchsize")
    return StepLine(step, total, seconds, loss, norm, tflops, batch, skipped, loss_scaled, not_finite)


def parse_time(text: str) -> float | None:
    """A time with no zone is taken as UTC."""
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()


def _number(text: str | None) -> float | None:
    """Primus puts a running mean after the step's own figure."""
    try:
        return float(text.partition("/")[0].partition("(")[0]) if text else None
    except ValueError:
        return None


def _count(text: str | None) -> int:
    number = _number(text)
    return int(number) if number and 0 < number < 1e12 else 0
