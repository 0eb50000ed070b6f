"""Checks a plain value against a type annotation, so that a field's annotation is its only specification."""

import copy
import enum
import math
import numbers
import os
from collections.abc import Collection
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from perf_recipes.credentials import masked
from perf_recipes.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Range:
    """Inclusive bounds on a number, for use in `Annotated`."""

    low: float
    high: float = math.inf


@dataclass(frozen=True, slots=True, eq=False)
class OneOf:
    """Choices that can be added to, for use in `Annotated`."""

    choices: Collection[str]


Size = Annotated[int, Range(1)]
Count = Annotated[int, Range(0)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
DType = Literal["float32", "bfloat16", "float16", "uint8"]

# Other ways to write a choice: Megatron's command line says bf16, and Megatron-Bridge's YAML says torch.bfloat16.
_SYNONYMS = {
    **{"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "uint8"},
    **{"float32": "fp32", "float64": "fp64", "bfloat16": "bf16"},
}
_SCALARS = (int, float, str, NoneType)
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


class _MismatchError(Exception):
    pass


def conform(key: str, value: object, annotation: Any) -> Any:
    """Return `value` as the annotated type, copying any list or dict, or refuse it in the name of `key`."""
    try:
        return _convert(value, annotation)
    except OverflowError:
        raise ConfigError(f"{key} is too large: a whole number may have 19 digits at most.", [key]) from None
    except _MismatchError:
        raise ConfigError(f"{key} must be {_describe(annotation)}, not {show(value, quote=True)}.", [key]) from None


def copied(values: dict[str, Any]) -> dict[str, Any]:
    """A deep copy that spends no time on numbers and text."""
    return {key: one if isinstance(one, _SCALARS) else copy.deepcopy(one) for key, one in values.items()}


def show(value: object, quote: bool = False) -> str:
    """Write a value as it would be typed in an override."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(show(item) for item in value)}]"
    return str(masked(repr(value) if quote and isinstance(value, str) else str(value)))


def _convert(value: object, annotation: Any) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise OverflowError
    if annotation is Any or (type(value) is annotation and annotation is not float):
        return value
    if (plain := _plain(value)) is not value:
        return _convert(plain, annotation)
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated and isinstance(args[1], OneOf):
        if isinstance(value, str) and value in args[1].choices:
            return value
    elif origin is Annotated:
        number = _convert(value, args[0])
        if args[1].low <= number <= args[1].high and number != math.inf:
            return number
    elif origin in (Union, UnionType):
        for option in args:
            try:
                return _convert(value, option)
            except _MismatchError:
                continue
    elif origin is Literal:
        spellings = [value]
        if isinstance(value, str):
            spellings += [name := value.removeprefix("torch."), _SYNONYMS.get(name, name)]
        for spelling in spellings:
            if spelling in args and not isinstance(spelling, bool):
                return args[args.index(spelling)]
    elif origin is list and isinstance(value, list | tuple):
        return [_convert(item, args[0]) for item in value]
    elif origin is dict and isinstance(value, dict):
        return {_convert(name, args[0]): _convert(item, args[1]) for name, item in value.items()}
    elif annotation is float and isinstance(value, int | float) and not (isinstance(value, bool) or math.isnan(value)):
        return float(value)
    raise _MismatchError


def _plain(value: object) -> object:
    """The plain data that an object of Python, NumPy, torch or Megatron-Core stands for; or else the object itself."""
    if type(value) in (bool, list, dict, tuple, *_SCALARS):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) or (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
        return str(value)
    if callable(value) and str(getattr(value, "__module__", "")).startswith(("torch.", "megatron.")):
        return getattr(value, "__name__", value)  # an activation
    return value


def _describe(annotation: Any) -> str:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated and isinstance(args[1], OneOf):
        return "one of " + ", ".join(args[1].choices)
    if origin is Annotated:
        low, high = args[1].low, args[1].high
        return _describe(args[0]) + (f" of at least {low}" if high == math.inf else f" from {low} to {high}")
    if origin in (Union, UnionType):
        return ", or ".join(_describe(option) for option in args)
    if origin is Literal:
        return "one of " + ", ".join(map(str, args))
    if origin is list:
        return f"a list like [a,b] (each item {_describe(args[0])})"
    if origin is dict:
        return "a mapping like {a:b}" + ("" if args[1] is Any else f" (each value {_describe(args[1])})")
    return _NOUNS[annotation]
