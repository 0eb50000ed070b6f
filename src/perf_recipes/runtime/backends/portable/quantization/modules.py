"""Which of a model's linears are quantized, in which format, and what they carry from step to step."""

import functools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.utils import unwrap_model
from torch import nn

from perf_recipes.config import ConfigContainer
from perf_recipes.model.context import excepted_format
from perf_recipes.model.precision import Format, matmul_format, output_format, plain_format, quantized_layers
from perf_recipes.model.spec import ModelSpec
from perf_recipes.runtime.backends.base import StepDuties, TrainingParts
from perf_recipes.runtime.backends.portable.experts import ExpertLinear
from perf_recipes.runtime.backends.portable.linear import ReplicatedLinear
from perf_recipes.runtime.backends.portable.quantization.delayed import Delayed
from perf_recipes.runtime.backends.portable.quantization.matmuls import QuantizedLinear
from perf_recipes.runtime.backends.portable.quantization.rounding import E4M3, E5M2, Element
from perf_recipes.runtime.backends.portable.quantization.schemes import multiplies_natively, scheme_of

_LINEARS = (ColumnParallelLinear, RowParallelLinear, ReplicatedLinear, ExpertLinear)


def _never_quantized(cfg: ConfigContainer) -> tuple[str, ...]:
    """The ends of the paths of those linears that stay plain even in a quantized layer."""
    whole = cfg.copy()
    whole.model.quant_recipe, whole.mixed_precision.first_last_layers_bf16 = None, False
    matrices = (matrix for layer in ModelSpec(whole).layers for matrix in layer.weights)
    return tuple({matrix.module for matrix in matrices if not matrix.format.is_quantized})


def formats(cfg: ConfigContainer, chunk: nn.Module) -> Iterator[tuple[str, nn.Module, Format]]:
    """The path and format of each quantized linear in one of Megatron-Core's models."""
    plain, layers = _never_quantized(cfg), quantized_layers(cfg)
    for path, module in chunk.named_modules():
        if not isinstance(module, _LINEARS) or path.endswith(plain):
            continue
        layer: Any = (start := re.match(r"decoder\.layers\.\d+", path)) and chunk.get_submodule(start[0])
        at_edge = layer is not None and layer.layer_number - 1 not in layers
        if at_edge or (path.startswith("mtp.") and cfg.get("model.keep_mtp_in_bf16")):
            continue
        usual = output_format(cfg) if path == "output_layer" else matmul_format(cfg)
        if (found := excepted_format(cfg, path, usual)) != plain_format(cfg):
            yield path, module, found


def _gradient_element(cfg: ConfigContainer, found: Format) -> Element:
    return E5M2 if cfg.mixed_precision.fp8 == "hybrid" and found == matmul_format(cfg) else E4M3


def _is_native(cfg: ConfigContainer, found: Format, device: torch.device) -> bool:
    return device.type == "cuda" and multiplies_natively(found, _gradient_element(cfg, found), device)


def describe(cfg: ConfigContainer, device: torch.device) -> str:
    """How the matmuls are done, for the log."""
    found = matmul_format(cfg)
    if not _is_native(cfg, found, device):
        return f"{found.name} is emulated"
    rest = ", and emulated in grouped experts" if cfg.model.num_moe_experts else ""
    return f"{found.name} is native{rest}"


class Quantization(StepDuties):
    """Gives each quantized linear its `quantized` attribute."""

    def __init__(self, cfg: ConfigContainer, parts: TrainingParts, device: torch.device) -> None:
        self.cfg, self.groups, self.device = cfg, parts.groups, device
        self.linears: list[QuantizedLinear] = []
        self._generators: dict[str, torch.Generator] = {}
        self._delayed: dict[str, Delayed] = {}
        for index, chunk in enumerate(unwrap_model(parts.chunks)):
            for path, module, found in formats(cfg, chunk):
                self.linears.append(linear := self._linear(f"{index}.{path}", module, found))
                vars(module)["quantized"] = linear

    def _linear(self, name: str, module: nn.Module, found: Format) -> QuantizedLinear:
        cfg, gradient = self.cfg, _gradient_element(self.cfg, found)
        scheme = scheme_of(found, gradient, functools.partial(self._generator, name, module))
        if found.name == "fp8ds":
            group = self.groups.tp_cp if cfg.get("model.tp_only_amax_red") else self.groups.tp_dp_cp
            matrices = len(module.weight) if isinstance(module, ExpertLinear) else 1
            delayed = functools.partial(Delayed, cfg=cfg, module=module, matrices=matrices, group=group)
            roles = {"input": E4M3, "weight": E4M3, "gradient": gradient}
            made = {
                role: delayed(one, device=self.device, is_forward=role != "gradient") for role, one in roles.items()
            }
            self._delayed |= {f"{name}.{role}": one for role, one in made.items()}
            scheme = scheme._replace(input=made["input"], weight=made["weight"], gradient=made["gradient"])
        return QuantizedLinear(scheme, not isinstance(module, ExpertLinear) and _is_native(cfg, found, self.device))

    def _generator(self, name: str, module: nn.Module) -> torch.Generator:
        """Tensor-parallel ranks that hold the same weight must round its gradient alike, or their copies would part."""
        groups = self.groups
        shard = 0 if isinstance(module, ReplicatedLinear) and not self.cfg.model.sequence_parallel else groups.tp.rank()
        seed = zlib.crc32(f"{self.cfg.rng.seed} {name} {groups.pp.rank()} {groups.dp_cp.rank()} {shard}".encode())
        self._generators[name] = torch.Generator(self.device).manual_seed(seed)
        return self._generators[name]

    def forward_backward(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        def run(**arguments: Any) -> Any:
            for linear in self.linears:
                linear.in_step = True
            try:
                reports = schedule(**arguments)
            finally:
                for linear in self.linears:
                    linear.in_step, linear.weight = False, None
            for delayed in self._delayed.values():
                delayed.end_step()
            return reports

        return run

    def state(self) -> dict[str, torch.Tensor]:
        found = {name: generator.get_state() for name, generator in self._generators.items()}
        return found | {name: torch.cat([one.history, one.scales[None]]).cpu() for name, one in self._delayed.items()}

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        for name in self._generators.keys() & state.keys():
            self._generators[name].set_state(state[name])
        for name in self._delayed.keys() & state.keys():
            delayed, stored = self._delayed[name], state[name].to(self.device)
            delayed.history, delayed.scales = torch.cat([delayed.history, stored[:-1]])[len(stored) - 1 :], stored[-1]
