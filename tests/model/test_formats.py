import pytest
from support.command_lines import resolved

from perf_recipes.model.spec import ModelSpec


@pytest.mark.parametrize(
    ("precision", "quantized", "expected"),
    [("nvfp4", True, "fp8mx"), ("fp8mx", True, "fp8mx"), ("nvfp4", False, "bf16")],
)
def test_the_output_layer_is_mxfp8_or_plain_as_in_megatron_core(precision, quantized, expected):
    cfg = resolved(f"deepseek_v3_pretrain_256gpu_gb300_{precision} model.fp8_output_proj={quantized}").config
    assert [matrix.format.name for matrix in ModelSpec(cfg).output.weights] == [expected]
