"""The extension's enumerations and plain records."""

import enum
from pathlib import Path
from typing import Any

import torch

_PACKINGS = "SB3HD SBH3D SBHD_SB2HD SBHD_SBH2D BS3HD BSH3D BSHD_BS2HD BSHD_BSH2D T3HD TH3D THD_T2HD THD_TH2D"
_SEPARATE = [f"{q}_{kv}_{kv}" for q in ("SBHD", "BSHD", "THD") for kv in ("SBHD", "BSHD")]
_FORMATS = "SBHD BSHD THD BSHD_2SBHD SBHD_2BSHD THD_2BSHD THD_2SBHD BHSD QKV_Format_NOT_SET"
_MASKS = "NO PADDING CAUSAL PADDING_CAUSAL CAUSAL_BOTTOM_RIGHT PADDING_CAUSAL_BOTTOM_RIGHT"
_LAYOUTS = [*_PACKINGS.split(), *_SEPARATE, *(f"Paged_KV_{layout}" for layout in _SEPARATE)]

_MEMBERS: dict[str, Any] = {
    "DType": {
        "kByte": 0,
        "kInt32": 2,
        "kFloat32": 4,
        "kFloat16": 5,
        "kBFloat16": 6,
        "kFloat8E4M3": 7,
        "kFloat8E5M2": 8,
        "kFloat4E2M1": 10,
    },
    "NVTE_Fused_Attn_Backend": {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2},
    "NVTE_Bias_Type": "NVTE_NO_BIAS NVTE_PRE_SCALE_BIAS NVTE_POST_SCALE_BIAS NVTE_ALIBI",
    "NVTE_Mask_Type": [f"NVTE_{mask}_MASK" for mask in _MASKS.split()],
    "NVTE_Softmax_Type": "NVTE_VANILLA_SOFTMAX NVTE_OFF_BY_ONE_SOFTMAX NVTE_LEARNABLE_SOFTMAX",
    "NVTE_QKV_Format": [f"NVTE_{name}" for name in _FORMATS.split()],
    "NVTE_QKV_Layout": [f"NVTE_{name}" for name in (*_LAYOUTS, "THD_THD_THD", "BHSD_BHSD_BHSD", "QKV_Layout_NOT_SET")],
    "NVTEScalingMode": (
        "NVTE_DELAYED_TENSOR_SCALING NVTE_MXFP8_1D_SCALING NVTE_BLOCK_SCALING_1D NVTE_BLOCK_SCALING_2D "
        "NVTE_NVFP4_1D_SCALING NVTE_INVALID_SCALING"
    ),
    "NVTERoutingMapFormat": "BYTEMAP BITMAP_U8",
    "NVTEQBHistogramMode": "TWO_KERNEL FUSED_ATOMIC",
    "CommOverlapType": "RS AG",
    "FP8FwdTensors": [f"GEMM{gemm}_{slot}" for gemm in (1, 2, 3) for slot in ("INPUT", "WEIGHT", "OUTPUT")],
    "FP8BwdTensors": [f"GRAD_{slot}{gemm}" for gemm in (1, 2, 3) for slot in ("OUTPUT", "INPUT")],
}

_numbered: Any = enum.IntEnum
TYPES: dict[str, Any] = {name: _numbered(name, members, start=0) for name, members in _MEMBERS.items()}
TYPES["FP8TensorMeta"] = type("FP8TensorMeta", (), {})

# Members that only some releases have: the file of the Python layer that names them if so, and their values.
_OPTIONAL = {
    "DType": ("constants.py", {"kFloat8E8M0": 9, "kFloat8UE5M3": 11}),
    "NVTE_Fused_Attn_Backend": ("cpp_extensions/fused_attn.py", {"NVTE_F16_max512_seqlen": 0}),
}
_TORCH_TYPES = {0: torch.uint8, 2: torch.int32, 4: torch.float32, 5: torch.float16, 6: torch.bfloat16}


def match_release(python_layer: Path) -> None:
    """The Python layer demands exactly the members of its own release."""
    for kind, (file, members) in _OPTIONAL.items():
        source = (python_layer / file).read_text(encoding="utf-8")
        TYPES[kind] = _numbered(kind, _MEMBERS[kind] | {name: n for name, n in members.items() if name in source})


def torch_type(dtype: int) -> torch.dtype:
    """The torch type that holds a `DType`. FP8 and FP4 are kept as bytes."""
    return _TORCH_TYPES.get(int(dtype), torch.uint8)
