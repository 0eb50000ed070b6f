"""The safetensors files of a Hugging Face model: their contents without torch, and parts of tensors with it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perf_recipes.data.hub import read_json
from perf_recipes.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_PLAIN = ("BF16", "F16", "F32", "F64")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # MXFP4's magnitudes; its fourth bit is the sign
_MX_BLOCK = 32
_PACKED_FP4 = "I8"  # DeepSeek-V4's experts, with a scale for each block of a row


@dataclass(frozen=True, slots=True)
class _Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def quantization(document: dict[str, Any]) -> dict[str, Any]:
    """How a `config.json` says that the weights are quantized. Any way but DeepSeek's and GPT-OSS's is refused."""
    settings: dict[str, Any] = document.get("quantization_config") or {}
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if settings and method != "mxfp4" and not (method == "fp8" and settings.get("weight_block_size")):
        raise ConfigError(
            f"its weights are quantized with {method}, and only block-scaled FP8 and MXFP4 can be read. "
            "Give the model's BF16 version."
        )
    return settings


class TensorFiles:
    """A folder's tensors. A quantized one goes by the name and shape that it has in full precision.

    Attributes:
        shapes: Of each tensor, by name.
    """

    def __init__(self, folder: Path, quantized: dict[str, Any], renamed: Callable[[str], str] = str) -> None:
        self._block = quantized.get("weight_block_size")
        self._stored = {renamed(name): stored for file in _files(folder) for name, stored in _contents(file).items()}
        self._open: tuple[Path, Any] | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, stored in self._stored.items():
            if name.endswith("_blocks") and f"{name.removesuffix('_blocks')}_scales" in self._stored:
                experts, outputs, blocks, _ = stored.shape
                self.shapes[name.removesuffix("_blocks")] = (experts, blocks * _MX_BLOCK, outputs)
            elif not name.endswith(("_scales", "_scale_inv")):
                if not self._is_plain(name) and not (self._block and f"{name}_scale_inv" in self._stored):
                    raise ConfigError(f"{name} is quantized to {stored.dtype}. Give the model's BF16 version.")
                is_packed = stored.dtype == _PACKED_FP4
                self.shapes[name] = (*stored.shape[:-1], 2 * stored.shape[-1]) if is_packed else stored.shape

    def _is_plain(self, name: str) -> bool:
        return self._stored[name].dtype in (("I32", "I64") if name.endswith(".tid2eid") else _PLAIN)

    def _part(self, name: str, index: tuple[int | slice, ...]) -> "Tensor":
        from safetensors import safe_open

        file = self._stored[name].file
        if self._open is None or self._open[0] != file:  # one file is mapped at a time
            self._open = file, safe_open(file, "pt")
        part: Tensor = self._open[1].get_slice(self._stored[name].name)[index]
        return part

    def rows(self, name: str, start: int, stop: int) -> "Tensor":
        """Those rows of a tensor."""
        import torch

        part = self._part(name, (slice(start, stop),))
        if self._is_plain(name):
            return part
        if self._stored[name].dtype == _PACKED_FP4:
            scales = self._part(f"{name}_scale_inv", (slice(start, stop),)).float()
            return _unpacked(part.view(torch.uint8)) * scales.repeat_interleave(_MX_BLOCK, 1)
        assert self._block is not None
        height, width = self._block
        scales = self._part(f"{name}_scale_inv", (slice(None),)).float()[torch.arange(start, stop) // height]
        return part.float() * scales[:, torch.arange(part.shape[1]) // width]

    def expert(self, name: str, number: int) -> "Tensor":
        """One expert of a stacked tensor, with its outputs as rows."""
        import torch

        if name in self._stored:
            return self._part(name, (number,)).t()
        packed, exponents = self._part(f"{name}_blocks", (number,)), self._part(f"{name}_scales", (number,))
        return torch.ldexp(_unpacked(packed), exponents.int()[..., None] - 127).flatten(1)


def _unpacked(packed: "Tensor") -> "Tensor":
    import torch

    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).int()
    return torch.tensor([*_E2M1, *(-value for value in _E2M1)])[codes]


def _files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():  # as in Transformers, it comes before an index
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise ConfigError(
            f"the directory has no {SINGLE} or {INDEX}. Pickled weights (.bin, .pt) can run code, so they are not "
            "read: convert them to safetensors."
        )
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise ConfigError(f"its {INDEX} has no weight_map. Download it again.")
    return [folder / name for name in sorted(set(map(str, files.values())))]


def _contents(file: Path) -> dict[str, _Stored]:
    from safetensors import SafetensorError, safe_open

    try:
        opened: Any = safe_open(file, "numpy")
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"its {file.name} is missing or damaged ({error}). Download it again.") from None
    return {name: _Stored(file, name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
