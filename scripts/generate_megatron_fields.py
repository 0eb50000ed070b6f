"""Rewrite src/perf_recipes/config/megatron_fields.py from the installed Megatron-Core. Run it after an upgrade."""

import dataclasses
import enum
import json
import math
import subprocess
import sys
import types
import typing
from pathlib import Path

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

TABLE = Path(__file__).resolve().parent.parent / "src/perf_recipes/config/megatron_fields.py"
CLASSES = {"model": MLATransformerConfig, "ddp": DistributedDataParallelConfig, "optimizer": OptimizerConfig}
# Objects in Megatron-Core and names in a config; the runtime converts them.
NAMED_OBJECTS = {"model.activation_func", "model.attention_backend"}
HEADER = '''"""The type and default of each plain-data field of Megatron-Core's configs, for checks without torch.

Written by scripts/generate_megatron_fields.py; do not edit.
"""

import math
from typing import Any, Literal

from perf_recipes.config.values import DType

'''


def annotation_source(annotation: object) -> str | None:
    """The annotation in the terms that `perf_recipes.config.values` checks, or None if it is not plain data."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is torch.dtype:
        return "DType"
    if annotation in (bool, int, float, str):
        return annotation.__name__
    if annotation is dict or origin is dict:
        return "dict[str, Any]"
    if origin is typing.Literal:
        return f"Literal{json.dumps(args)}"
    if origin in (list, tuple):
        item = annotation_source(args[0])
        return item and f"list[{item}]"
    if origin in (typing.Union, types.UnionType):
        options = dict.fromkeys(filter(None, map(annotation_source, args)))
        return " | ".join([*options, "None"] if types.NoneType in args else options) if options else None
    return None


def default_source(field: dataclasses.Field) -> str:
    """The field's default, as plain data."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if isinstance(default, torch.dtype):
        return repr(str(default).removeprefix("torch."))
    if isinstance(default, enum.Enum):
        return repr(default.name)
    if callable(default):
        return repr(default.__name__)
    return "math.inf" if default == math.inf else repr(list(default) if isinstance(default, tuple) else default)


def table_source() -> str:
    """The text of the table."""
    rows = {}
    for section, cls in CLASSES.items():
        for field in dataclasses.fields(cls):
            key = f"{section}.{field.name}"
            annotation = "str" if key in NAMED_OBJECTS else annotation_source(field.type)
            if annotation and field.init and not field.name.startswith("_"):
                default = default_source(field)
                if default == "None" and not annotation.endswith("None"):
                    annotation += " | None"
                rows[key] = f"    {key!r}: ({annotation}, {default}),\n"
    general = {f"model.{field.name}" for field in dataclasses.fields(TransformerConfig)}
    latent = "".join(f"    {key!r},\n" for key in rows if key.startswith("model.") and key not in general)
    fields = f"FIELDS: dict[str, tuple[Any, Any]] = {{\n{''.join(rows.values())}}}\n"
    return f"{HEADER}{fields}\nLATENT_ATTENTION_ONLY = {{\n{latent}}}\n"


if __name__ == "__main__":
    TABLE.write_text(table_source())
    subprocess.run([sys.executable, "-m", "ruff", "format", TABLE], check=True)
