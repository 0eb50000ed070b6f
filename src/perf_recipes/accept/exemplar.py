"""The workloads of NVIDIA's Exemplar suite, from exemplar.yaml in NVIDIA/exemplar-performance."""

NUM_GPUS = 512
SUITES = {"exemplar": "26.06", "exemplar-26.08": "26.08", "exemplar-26.10": "26.10"}
"""The release that each name of a suite stands for."""

_BLACKWELLS = ("gb300", "gb200", "b300", "b200")


def _on_blackwells(precisions: str, **exceptions: str) -> dict[str, str]:
    return dict.fromkeys(_BLACKWELLS, precisions) | exceptions


_26_06 = {
    "deepseek_v3": _on_blackwells("bf16 fp8 nvfp4", b200="bf16 fp8"),
    "gpt_oss_120b": _on_blackwells("bf16", h100="bf16"),
    "kimi_k2": _on_blackwells("fp8"),
    "llama31_405b": _on_blackwells("fp8 nvfp4"),
    "llama3_70b": _on_blackwells("fp8 nvfp4", h100="bf16 fp8"),
    "nemotronh_56b": _on_blackwells("fp8", h100="fp8"),
    "nemotron_3_super": _on_blackwells("bf16", gb300="bf16 fp8", b200="bf16 fp8"),
    "qwen3_235b_a22b": _on_blackwells("bf16", h100="bf16"),
}
_26_08 = _26_06 | {
    "nemotron_3_super": _on_blackwells("bf16", gb300="bf16 fp8"),
    "qwen3_235b_a22b": _on_blackwells("bf16 fp8", h100="bf16"),
}
_26_10 = _26_08 | {
    "deepseek_v3": _on_blackwells("bf16 fp8 nvfp4"),
    "deepseek_v4_flash": _on_blackwells("fp8"),
    "gpt_oss_120b": _on_blackwells("bf16", h100="bf16", gb300="bf16 fp8", gb200="bf16 fp8"),
    "kimi_k2": {},
    "nemotronh_56b": {},
    "nemotron_3_super": _on_blackwells("bf16", gb300="bf16 fp8", gb200="bf16 fp8"),
    "qwen3_235b_a22b": _on_blackwells("bf16 fp8 nvfp4", h100="bf16"),
}
_RELEASES = {"26.06": _26_06, "26.08": _26_08, "26.10": _26_10}


def workloads(suite: str, gpu: str) -> list[tuple[str, str]]:
    """Each model and precision. "fp8" is whichever FP8 the model has a recipe in."""
    return [(model, one) for model, gpus in _RELEASES[SUITES[suite]].items() for one in gpus.get(gpu, "").split()]


def no_pass(suite: str) -> str:
    """What every plan of the suite says."""
    return (
        f"These are the workloads of NVIDIA's Exemplar suite, release {SUITES[suite]}. Its baselines are not public "
        "and NVIDIA reviews the logs itself, so no result here is an Exemplar pass."
    )
