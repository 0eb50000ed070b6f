"""The cuDNN frontend's CuTe DSL kernels: the fused grouped MLP, and the Mamba-2 scan."""

import functools
import types
from typing import Any

import torch

from perf_recipes.rehearsal.gpu import values
from perf_recipes.rehearsal.gpu.driver import nothing
from perf_recipes.rehearsal.gpu.memory import empty, like
from perf_recipes.rehearsal.ledger import LEDGER, Role
from perf_recipes.rehearsal.stand_ins.library import VERSIONS, absent, counted, provide, require
from perf_recipes.rehearsal.stand_ins.mamba import count_scan

_ROW_MULTIPLE = 256


def _rows(offsets: torch.Tensor, capacity: int) -> int:
    ends = values.numbers(offsets)
    require(all(end % _ROW_MULTIPLE == 0 for end in ends), f"Each expert's rows must be a multiple of {_ROW_MULTIPLE}")
    return min(ends[-1], capacity)


def _multiply(given: dict[str, Any], role: Role) -> tuple[int, int]:
    """Enter the product of `a_tensor` with each expert's weight, and return the shape of its result."""
    a, is_fp4 = given["a_tensor"], given["sf_vec_size"] == 16
    inner, width = a.shape[1] * (2 if is_fp4 else 1), given.get("n") or given["b_tensor"].shape[0]
    weight = (width, inner) if role == "forward" else (inner, width)
    rows = _rows(given["padded_offsets"], len(a))
    LEDGER.multiplied_by_experts(rows, weight, role, "nvfp4" if is_fp4 else "mxfp8")
    return len(a), width


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return empty((1, rows, columns), dtype).permute(1, 2, 0)


def _scales(rows: int, columns: int) -> torch.Tensor:
    """MXFP8 scales in the tensor cores' tiled layout."""
    return empty((1, -(-rows // 128), -(-columns // 128), 32, 4, 4), torch.float8_e8m0fnu).permute(3, 4, 1, 5, 2, 0)


def _output(rows: int, columns: int, dtype: torch.dtype, name: str) -> dict[str, Any]:
    """An output in high precision, or in MXFP8 scaled both along its rows and along its columns."""
    outputs = {name: _matrix(rows, columns, dtype)}
    if dtype.itemsize == 1:
        outputs["d_col_tensor"] = _matrix(rows, columns, dtype)
        outputs |= {"sfd_row_tensor": _scales(rows, columns), "sfd_col_tensor": _scales(columns, rows)}
    return outputs


def _activation(gated: bool, **given: Any) -> dict[str, Any]:
    rows, width = _multiply(given, "forward")
    activated = width // 2 if gated and given.get("act_func") != "srelu" else width
    amax = {name: empty((len(given["padded_offsets"]), 1), torch.float32) for name in ("amax", "post_rht_amax")}
    return {
        "c_tensor": _matrix(rows, width, given["c_dtype"]),
        **_output(rows, activated, given["d_dtype"], "d_tensor"),
        **{f"{name}_tensor": tensor for name, tensor in amax.items()},
    }


def _activation_gradient(*, deterministic: bool = False, **given: Any) -> dict[str, Any]:
    rows, activated = _multiply(given, "input gradient")
    width, experts = given["c_tensor"].shape[1], len(given["padded_offsets"])
    outputs = _output(rows, width, given["d_dtype"], "d_row_tensor")
    outputs["dprob_tensor"] = given["dprob_tensor"]
    outputs["dbias_tensor"] = empty((experts, width, 1), torch.bfloat16) if given.get("generate_dbias") else None
    if given.get("use_dsrelu_reuse"):
        outputs["d_srelu_tensor"] = _matrix(rows, activated, given["d_dtype"])
        outputs["sfd_col_d_srelu_tensor"] = _scales(activated, rows)
    return outputs


def _linear(**given: Any) -> dict[str, Any]:
    rows, width = _multiply(given, "input gradient" if given.get("discrete_col_sfd") else "forward")
    output = given.get("d_tensor")
    return {"d_tensor": _matrix(rows, width, given["d_dtype"]) if output is None else output}


def _weight_gradient(*, a_tensor: torch.Tensor, b_tensor: torch.Tensor, offsets_tensor: Any, **given: Any) -> None:
    is_fp4 = given["sf_vec_size"] == 16
    rows = _rows(offsets_tensor, a_tensor.shape[1] * (2 if is_fp4 else 1))
    weight = (a_tensor.shape[0], b_tensor.shape[1])
    LEDGER.multiplied_by_experts(rows, weight, "weight gradient", "nvfp4" if is_fp4 else "mxfp8")


def _scan_forward(x: torch.Tensor, dt: Any, A: Any, B: torch.Tensor, *others: Any, **options: Any) -> tuple[Any, ...]:
    count_scan("forward", x, B.shape[-1])
    return like(x), None, None, like(x)


class _Port:
    """A tensor of a cuDNN graph."""

    def __init__(self, shape: Any = (), name: str = "", **options: Any) -> None:
        self.name = name

    def set_output(self, value: object) -> "_Port":
        return self

    set_data_type = set_output


class _ScanBackward:
    """The one cuDNN graph that Megatron-Core builds by hand."""

    validate = build_operation_graph = create_execution_plans = check_support = build_plans = nothing
    tensor = _Port

    def mamba2_bwd(self, **ports: Any) -> list[_Port]:
        return [_Port() for _ in range(9)]

    def get_workspace_size(self) -> int:
        return 0

    def execute(self, buffers: dict[_Port, torch.Tensor], workspace: torch.Tensor, handle: object) -> None:
        LEDGER.used("cudnn.mamba2_bwd")
        named = {port.name: tensor for port, tensor in buffers.items()}
        count_scan("input gradient", named["dO"], named["k"].shape[-1])


def install() -> None:
    """Provide `cudnn`."""
    kernels: dict[str, Any] = {
        "glu": functools.partial(_activation, True),
        "glu_hadamard": functools.partial(_activation, True),
        "srelu": functools.partial(_activation, False),
        "dglu": _activation_gradient,
        "dsrelu": _activation_gradient,
        "quant": _linear,
        "wgrad": _weight_gradient,
    }
    provide(
        "cudnn",
        {f"grouped_gemm_{name}_wrapper_sm100": kernel for name, kernel in kernels.items()},
        __version__=VERSIONS["nvidia-cudnn-frontend"],
        pygraph=_ScanBackward,
        create_handle=object,
        set_stream=nothing,
        data_type=types.SimpleNamespace(HALF=0, BFLOAT16=1, FLOAT=2, INT32=3),
        heur_mode=types.SimpleNamespace(A=0),
    )
    provide("cudnn.linear_attention")
    provide("cudnn.linear_attention.ops", gated_delta_net=absent("cuDNN's delta rule"))
    vars(torch.ops.cudnn).update(mamba2_fwd=counted("cudnn.mamba2_fwd", _scan_forward))
