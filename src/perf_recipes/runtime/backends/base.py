"""What the loop asks of a backend."""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.overlap import ParameterGather
from perf_recipes.runtime.ranks import Ranks


@dataclass(frozen=True, slots=True)
class TrainingParts:
    """What a trainer has built on this rank."""

    config: Any
    groups: Any
    chunks: list[Any]
    optimizer: Any
    gather: ParameterGather


class StepDuties:
    """The points at which a backend takes part in a step, in their order. By default it does nothing at any."""

    def before_step(self) -> None:
        """Before gradients are zeroed."""

    def after_zeroing(self) -> None:
        """Before the first forward pass."""

    def forward_backward(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        """Called once: what to run in place of the pipeline schedule."""
        return schedule

    def update(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """Called once: what to run in place of the optimizer's step."""
        return step

    def after_update(self) -> None:
        """After an update that the optimizer did not skip."""

    def after_last_step(self) -> None:
        """Before the last update is gathered."""

    def close(self) -> None:
        """After that, while process groups still stand."""

    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint keeps for this rank, and gives back to a run of the same layout."""
        return {}

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        """Take what `state` gave. That run may have had another precision."""


class Backend(abc.ABC):
    """Supplies kernels and start-up duties. Megatron-Core objects are typed `Any`: it ships no types."""

    def __init__(self, cfg: ConfigContainer, ranks: Ranks, device: torch.device) -> None:
        self.cfg, self.ranks, self.device = cfg, ranks, device

    def describe(self) -> str:
        """The backend and the device, for the log."""
        if self.device.type == "cpu":
            device = f"CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)} for each rank"
        else:
            device = torch.cuda.get_device_name(self.device)
        return f"{self.cfg.target.backend} backend on {device}; torch {torch.__version__}"

    def quantization(self) -> str | None:
        """Whether the precision is native or emulated, where the backend quantizes by itself."""
        return None

    @abc.abstractmethod
    def active(self) -> contextlib.AbstractContextManager[None]:
        """Holds from before the first collective until training ends."""

    @abc.abstractmethod
    def model_settings(self) -> dict[str, Any]:
        """Fields of Megatron-Core's model config that the backend decides."""

    @abc.abstractmethod
    def gpt_specs(self, config: Any, vp_stage: int | None) -> tuple[Any, Any]:
        """The decoder's spec, and the MTP block's or `None`, for one chunk of a transformer."""

    @abc.abstractmethod
    def hybrid_spec(self, config: Any) -> Any:
        """The spec of a Mamba hybrid's layer stack."""

    def before_model(self, config: Any, groups: Any) -> None:  # noqa: B027 (optional)
        """Duties that fall after process groups and seeds, and before the first layer is built."""

    def build_optimizer(self, build: Callable[[], Any]) -> Any:
        """Call `build`, which makes Megatron-Core's optimizer, and adjust the result to the backend's kernels."""
        return build()

    def step_duties(self, parts: TrainingParts) -> StepDuties:
        """The backend's part in each step."""
        return StepDuties()
