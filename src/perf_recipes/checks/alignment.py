"""Quantized matmuls work on whole blocks, so each rank's part of every matrix must be made of them."""

import math
from collections.abc import Iterator

from perf_recipes.findings import Problem, Rule, nearest_multiples, rounded
from perf_recipes.model.precision import Format
from perf_recipes.model.spec import ModelSpec

QUANTIZATION_ALIGNMENT = Rule("quantization-alignment", "impossible")


def problems(spec: ModelSpec) -> Iterator[Problem]:
    """One for each key that is to blame. The experts' token counts are not here: Megatron-Core pads them."""
    model, found = spec.cfg.model, dict[str, tuple[int, int, str, Format]]()
    if spec.cfg.target.backend == "portable":  # It pads each matrix with zeros.
        return
    matrices = [(layer, one) for layer in spec.layers for one in layer.weights if one.format.is_quantized]
    for layer, matrix in matrices:
        for size, name, ranks in (matrix.outputs, matrix.inputs):
            unit = matrix.format.block * ranks
            if size % unit and not size % ranks:  # One that does not even split breaks another rule.
                value = getattr(model, name) or layer.architecture()[name]
                unit //= 1 if size % value else math.gcd(unit, size // value)  # Twice the value needs half the unit.
                unit = math.lcm(unit, found[name][1] if name in found else 1)
                found[name] = value, unit, f"{matrix.module} is {size // ranks} wide on each rank", matrix.format
    if matrices:
        coarsest = max((one.format for _, one in matrices), key=lambda one: one.block)
        sharers = model.context_parallel_size * (model.tensor_model_parallel_size if model.sequence_parallel else 1)
        unit = sharers * coarsest.block // math.gcd(coarsest.block, spec.cfg.train.micro_batch_size)
        if model.seq_length % unit:
            found["seq_length"] = model.seq_length, unit, f"a rank has {spec.output.ctx.sp_tokens:g} tokens", coarsest
    for name, (value, unit, fact, used) in found.items():
        key, need = f"model.{name}", f"{used.name} matmuls work on blocks of {used.block}"
        message = f"With {key}={value}, {fact}, but {need}. Try {nearest_multiples(value, unit)}."
        yield QUANTIZATION_ALIGNMENT.error((key,), message, *rounded(key, value, unit))
