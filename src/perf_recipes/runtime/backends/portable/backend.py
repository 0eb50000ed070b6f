"""The portable backend: PyTorch kernels, on CPU or on any CUDA GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from perf_recipes.model.precision import matmul_format
from perf_recipes.runtime.backends.base import Backend, StepDuties, TrainingParts
from perf_recipes.runtime.backends.portable import specs
from perf_recipes.runtime.backends.portable.allocator import keep_freed_memory
from perf_recipes.runtime.backends.portable.fusion import compiling
from perf_recipes.runtime.backends.portable.quantization import modules
from perf_recipes.runtime.patches import kernels, no_cuda, no_engine
from perf_recipes.runtime.patches.patch import applied


class PortableBackend(Backend):
    """Trains with nothing but PyTorch under Megatron-Core."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(applied([*no_engine.PATCHES, *kernels.PATCHES]))
            if self.device.type == "cpu":
                keep_freed_memory()
                stack.enter_context(applied([*no_cuda.torch_views(), *no_cuda.PATCHES]))
            stack.enter_context(compiling(self.cfg, self.device))
            yield

    def model_settings(self) -> dict[str, Any]:
        # Megatron-Core quantizes only through Transformer Engine, so it is told of no format.
        unquantized = {"fp8": None, "fp4": None, "fp8_output_proj": False, "first_last_layers_bf16": False}
        return {"transformer_impl": "local", "gdn_kernel_backend": "torch", **unquantized}

    def quantization(self) -> str | None:
        return modules.describe(self.cfg, self.device) if matmul_format(self.cfg).is_quantized else None

    def step_duties(self, parts: TrainingParts) -> StepDuties:
        return modules.Quantization(self.cfg, parts, self.device) if self.quantization() else StepDuties()

    def gpt_specs(self, config: Any, vp_stage: int | None) -> tuple[Any, Any]:
        decoder = specs.gpt_spec(config, vp_stage)
        return decoder, specs.mtp_spec(config, decoder, vp_stage) if config.mtp_num_layers else None

    def hybrid_spec(self, config: Any) -> Any:
        return specs.hybrid_spec(config)

    def build_optimizer(self, build: Callable[[], Any]) -> Any:
        on_cpu = no_cuda.WHILE_BUILDING_OPTIMIZER if self.device.type == "cpu" else ()
        with applied([*no_engine.WHILE_BUILDING_OPTIMIZER, *on_cpu]):
            optimizer = build()
        for group in optimizer.param_groups:
            group["fused"] = True  # torch reads this at each step, and Megatron-Core takes no argument for it
        return optimizer
