"""Megatron's step line, and the times that its logs carry."""

import datetime
import math
import re
from dataclasses import dataclass

HEAD = re.compile(r"iteration\s+(\d{1,12})\s*/\s*(\d{1,12})\s*\|", re.ASCII)
STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)\]\s*", re.ASCII)


@dataclass(slots=True)
class StepLine:
    """A field that the line lacks is `None`."""

    seconds: float | None
    loss: float | None
    tflops: float | None
    batch: str | None
    skipped: int
    loss_scaled: bool
    not_finite: str | None
    """The field that shows a NaN."""


def parse_fields(text: str) -> StepLine:
    """Read what follows the head. Spaces count for nothing, since wrapping adds and drops them.

    A field counts only when its closing bar is there, so a line that was cut short gives no shortened number.
    """
    pairs = (field.partition(":") for field in "".join(text.split()).split("|")[-2::-1])
    fields = {key: value for key, _, value in pairs}
    seconds = _number(fields.get("elapsedtimeperiteration(s)"))
    if (milliseconds := _number(fields.get("elapsedtimeperiteration(ms)"))) is not None:
        seconds = milliseconds / 1000
    loss = _number(fields.get("lmloss") or fields.get("lm_loss") or fields.get("loss"))
    tflops = _number(fields.get("throughputperGPU(TFLOP/s/GPU)") or fields.get("TFLOPs"))
    norm = _number(fields.get("gradnorm"))
    skipped, loss_scaled = _count(fields.get("numberofskippediterations")), (_number(fields.get("lossscale")) or 0) > 1
    not_finite = None
    if loss is not None and not math.isfinite(loss):
        not_finite, loss = f"the loss is {loss}", None
    elif norm is not None and not math.isfinite(norm) and not (skipped and loss_scaled):
        not_finite = f"the gradient norm is {norm}"
    elif count := _count(fields.get("numberofnaniterations")):
        not_finite = f"the number of NaN iterations is {count}"
    return StepLine(
        seconds if seconds and 1e-9 < seconds < 1e9 else None,
        loss,
        tflops if tflops and 0 < tflops < 1e12 else None,
        fields.get("globalbatchsize"),
        skipped,
        loss_scaled,
        not_finite,
    )


def is_whole(text: str) -> bool:
    """Whether nothing more of the line can follow."""
    return "nan iterations" in text and text.rstrip().endswith("|")


def parse_time(text: str) -> float | None:
    """A time with no zone is taken as UTC."""
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()


def _number(text: str | None) -> float | None:
    try:
        return float(text) if text else None
    except ValueError:
        return None


def _count(text: str | None) -> int:
    number = _number(text)
    return int(number) if number and 0 < number < 1e12 else 0
