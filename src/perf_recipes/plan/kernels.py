"""The work of single operations on one GPU, for one microbatch, forward and backward together.

Traffic is counted in passes over a tensor, and launches as the kernels that the usual implementation starts. Both are
estimates from what each operation must read and write; the fitted constants absorb what they have in common.
"""

from fnmatch import fnmatchcase

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import EXPERT_ROWS
from perf_recipes.plan.hardware import Hardware
from perf_recipes.plan.links import Links
from perf_recipes.plan.work import Work

_OPERAND_BYTES = {"fp32": 4.0, "bf16": 2.0, "nvfp4": 0.5}
_QUANTIZING_BYTES = {"fp8cs": 6.0, "fp8ds": 4.0, "fp8mx": 4.0, "fp8sc": 4.0, "nvfp4": 7.0}
"""For one value: reading it, again for its largest magnitude where that is needed, and writing rows and columns."""
_GATHERS_INPUT, _GATHERS_GRADIENT = ("linear_qkv", "linear_fc1", "in_proj"), ("linear_proj", "linear_fc2", "out_proj")
_LIBRARY_CALL = 4
"""The host's work for a matmul or a collective, in launches of a plain kernel."""


class Kernels:
    """Operations at a config's sizes, in one precision."""

    def __init__(self, cfg: ConfigContainer, hardware: Hardware, precision: str, path: str = "decoder") -> None:
        model = cfg.model
        self.cfg, self.hardware, self.links = cfg, hardware, Links(cfg, hardware)
        self.precision, self.path = precision, path
        self.value_bytes = 2 if cfg.mixed_precision.bf16 else 4
        self.tp = model.tensor_model_parallel_size
        self.tokens = cfg.train.micro_batch_size * model.seq_length / model.context_parallel_size
        self.own_tokens = self.tokens / (self.tp if model.sequence_parallel else 1)
        """Between the split matmuls, sequence parallelism leaves a rank this many."""

    def elementwise(self, values: float, passes: float, launches: float = 2, name: str = "elementwise") -> Work:
        """Work that memory's speed limits."""
        seconds = values * passes * self.value_bytes / self.hardware.hbm
        return Work({name: seconds, "launches": launches, "kernels": launches})

    def linear(self, name: str, tokens: float, inputs: float, outputs: float) -> Work:
        """A matmul, and the two that give its gradients."""
        precision = self._precision_of(name)
        work = self._matmuls("matmul", precision, tokens, inputs, outputs, 1)
        # The side that sequence parallelism gathers is quantized first, each rank its own part.
        before = self.own_tokens / self.tokens
        values = inputs * (before if name.endswith(_GATHERS_INPUT) else 1)
        values += outputs * (before if name.endswith(_GATHERS_GRADIENT) else 1)
        work["quantizing"] = self._quantizing(precision, tokens * values)
        work["kernels"] = 5 if work["quantizing"] else 3
        work["launches"] = _LIBRARY_CALL * work["kernels"]
        return work

    def grouped(self, name: str, rows: float, inputs: float, outputs: float, experts: int) -> Work:
        """The same for each of a rank's experts, which share `rows`. Fused experts quantize as they write."""
        model, precision = self.cfg.model, self._precision_of(name)
        fused = model.use_transformer_engine_op_fuser and model.moe_grouped_gemm
        rows += experts * EXPERT_ROWS / 2  # Padding wastes half a tile, on average.
        work = self._matmuls("fused" if fused else "grouped", precision, rows, inputs, outputs, experts)
        quantizing = self._quantizing(precision, rows * (max(inputs, outputs) if fused else inputs + outputs))
        work["quantizing" if fused else "split_quantizing"] = quantizing
        work["kernels"] = (5 if quantizing else 3) * (1 if model.moe_grouped_gemm else experts)
        work["launches"] = _LIBRARY_CALL * work["kernels"]
        if model.moe_grouped_gemm and not (fused or model.moe_use_grouped_tensor):
            work["expert_launches"] = work["kernels"] * experts
        return work

    def tensor_parallel(self) -> Work:
        """Around a split pair of matmuls. What the weight gradient's matmul hides in any case counts half.

        Sequence parallelism scatters two outputs and gathers three inputs, which travel quantized. Without it there
        are two all-reduces, each a scatter and a gather.
        """
        values, is_split = self.tokens * self.cfg.model.hidden_size, self.cfg.model.sequence_parallel
        gathered = _OPERAND_BYTES.get(self.precision, 1.0) if is_split else self.value_bytes
        work = self.links.ring("tp", self.tp, 1, values * self.value_bytes, 1.5)
        work.add(self.links.ring("tp", self.tp, 1, values * gathered, 2.5 if is_split else 1.5))
        work["launches"] = _LIBRARY_CALL * 5 * (self.tp > 1)
        return work

    def _precision_of(self, name: str) -> str:
        for pattern, precision in (self.cfg.model.quant_recipe or {}).items():
            if self.precision not in ("bf16", "fp32") and fnmatchcase(f"{self.path}.layers.0.{name}", pattern):
                return "fp8mx" if precision == "mxfp8" else precision
        return self.precision

    def _matmuls(self, kind: str, precision: str, rows: float, inputs: float, outputs: float, matrices: int) -> Work:
        operand, weights = _OPERAND_BYTES.get(precision, 1.0), matrices * inputs * outputs
        gradient = 4 if self.cfg.ddp.grad_reduce_in_fp32 else self.value_bytes
        accumulating = 2 * gradient + (0 if self.cfg.model.gradient_accumulation_fusion else 2 * self.value_bytes)
        moved = rows * (inputs + outputs) * (2 * operand + self.value_bytes) + weights * (2 * operand + accumulating)
        flops = 6 * rows * inputs * outputs
        return Work(
            {f"{kind}.{precision}": flops / self.hardware.peak(precision), "operands": moved / self.hardware.hbm}
        )

    def _quantizing(self, precision: str, values: float) -> float:
        return values * _QUANTIZING_BYTES.get(precision, 0.0) / self.hardware.hbm
