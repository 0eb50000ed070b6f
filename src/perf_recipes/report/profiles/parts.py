"""The parts of a step, and which of them a kernel or an operator belongs to."""

import enum
import functools
import re


class Part(enum.StrEnum):
    """A member's name in lower case is its key in JSON."""

    MATMULS = "matmuls"
    EXPERTS = "experts"
    ATTENTION = "attention"
    QUANTIZING = "quantizing"
    MEMORY_BOUND = "memory-bound work"
    OPTIMIZER = "optimizer"
    UNRECOGNIZED = "unrecognized kernels"
    COMMUNICATION = "exposed communication"
    IDLE = "idle"


# The first that matches wins, because a kernel's name often holds those of the libraries that it is built with.
_KERNELS = {
    Part.COMMUNICATION: r"[nr]ccl|deep_?ep|::ep::|hybrid_?ep|nvshmem|userbuffers|cross_device_reduce|memcpy ptop",
    Part.ATTENTION: r"flash|fmha|sdpa|attn|attention",
    Part.EXPERTS: r"group(ed)?_?(gemm|mm)(?!::)|[mk]_grouped|groupproblemshape|fused_moe",
    Part.MATMULS: r"gemm|gemv|nvjet|xmma|cijk_|cublas|matmul|^bmm_|cutlass.*tensorop|scudnn|winograd|convolve|[dw]grad",
    Part.QUANTIZING: (
        r"quantiz|fp[48]_quant|cast.*fp[48]|fp[48].*cast|cast_(and_)?transpose|cast_back|amax|swizzle|hadamard"
    ),
    Part.MEMORY_BOUND: (
        r"at::native|at_cuda_detail|^triton_|cub::|rocprim|transformer_engine|cudnn::|miopen|^mem(cpy|set)|multi_tensor"
        r"|elementwise|norm|softmax|rope|rotary|glu|gelu|silu|relu|permute|sort|topk|entropy|transpose|copy|reduce"
        r"|embedding|_chunk_|conv1d"
    ),
}
_OPERATORS = {
    Part.COMMUNICATION: r"^(_?c10d|gloo:|nccl:|record_param_comms)",
    Part.ATTENTION: r"^aten::.*attention",
    Part.EXPERTS: r"^aten::.*grouped_mm",
    Part.MATMULS: r"^(aten::(_scaled_|add|badd|addb)?b?m[mv]_?$|aten::.*convolution|mkldnn::_linear)",
    Part.MEMORY_BOUND: r"^aten::",
}


@functools.lru_cache(maxsize=1 << 14)
def kernel_part(name: str) -> Part:
    """By its name alone."""
    lower = name[:2000].lower()
    return next((part for part, pattern in _KERNELS.items() if re.search(pattern, lower)), Part.UNRECOGNIZED)


@functools.lru_cache(maxsize=1 << 14)
def operator_part(name: str) -> Part | None:
    """`None` for a range that only holds operators, such as an autograd node or a custom function."""
    found = next((part for part, pattern in _OPERATORS.items() if re.search(pattern, name[:200])), None)
    return found or (Part.UNRECOGNIZED if re.fullmatch(r"\w+::\w+", name) else None)


@functools.lru_cache(maxsize=1 << 14)
def module_part(path: str) -> Part | None:
    """The part that takes all the work of one of Megatron-Core's modules."""
    names = path.split(".")
    if names[-1] == "core_attention" or "fused_attention" in names or "flash_attention" in names:
        return Part.ATTENTION
    return Part.EXPERTS if "experts" in names else None
