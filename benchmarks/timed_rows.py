"""Measured and published step times, each with the work of the config that it ran."""

import csv
import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

from measured_rows import config_of

from perf_recipes import catalog, tuning
from perf_recipes.config import ConfigContainer, balanced_layout
from perf_recipes.config.arithmetic import is_interleaved, pipeline_stages
from perf_recipes.config.published import PROXY_CHANGES
from perf_recipes.errors import ConfigError
from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.hardware import hardware_of
from perf_recipes.plan.workload import Workload, workload_of
from perf_recipes.tuning import RecipeName

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"
_STATIC_EXPERTS_SINCE = "26.06"
_WITHOUT_MTP = {"model.mtp_num_layers": None}
_PUBLISHED_PRECISIONS = {"FP8-CS": "fp8", "FP8-SC": "fp8sc"}
_KIMI_K2 = {
    "model.num_attention_heads": 64,
    "model.num_query_groups": 64,
    "model.num_moe_experts": 384,
    "model.moe_router_num_groups": 1,
    "model.moe_router_group_topk": 1,
    "model.moe_layer_freq": [0] + [1] * 60,
    "model.vocab_size": 163840,
    "model.recompute_granularity": "selective",
    "model.recompute_modules": ["mla_up_proj"],
    "model.cuda_graph_impl": "none",
    "optimizer.use_distributed_optimizer": True,
    "comm_overlap.overlap_param_gather": False,
    **_WITHOUT_MTP,
}
"""How Kimi K2 and its recipe differ from DeepSeek-V3. Its Muon optimizer is priced as Adam."""


@dataclass(frozen=True)
class Timed:
    """One row, ready to be predicted."""

    row: dict
    config: ConfigContainer
    workload: Workload

    @property
    def step_s(self):
        return self.row["measured"].get("step_s")

    @property
    def release(self):
        """The container, without its patch number."""
        return self.row.get("container", "")[:5] or None

    @property
    def group(self):
        """The model and the GPU. A model is known by its widths, so that a shallower copy is the same model."""
        model = self.config.model
        width = model.moe_ffn_hidden_size if model.num_moe_experts else model.ffn_hidden_size
        hidden = model.hidden_size if "proxy" not in self.row.get("notes", "") else 7168
        return self.config.target.gpu, hidden, width, model.num_moe_experts


def read_rows(path):
    """The rows of a file shaped like `measured.json`."""
    document = json.loads(Path(path).read_text(encoding="utf-8"))
    return document["rows"] if isinstance(document, dict) else document


def published_rows(path=REFERENCE / "published.csv"):
    """The results of `published.csv`, in the shape of the measured rows."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        return [_as_row(line) for line in csv.DictReader(file) if line["tokens_per_s_per_gpu"]]


def _as_row(line):
    size = {key: int(text) if text.isdecimal() else None for key, text in line.items()}
    gpu = re.search(r"G?[BH]\d00", line["system"])[0].lower()
    precision = _PUBLISHED_PRECISIONS.get(line["precision"], line["precision"].lower())
    tokens = size["gbs"] * size["seq_length"] / size["num_gpus"]
    return {
        "id": f"published/{line['container']}/{line['model']}/{gpu}/{precision}/gbs{size['gbs']}",
        "set": "published",
        "container": line["container"],
        "gpu": gpu,
        "num_gpus": size["num_gpus"],
        "precision": precision,
        "model": {"name": line["model"]},
        "layout": {key: size[key] or 1 for key in ("tp", "pp", "cp", "ep")}
        | {key: size[key] for key in ("vp", "fsdp")},
        "batch": {"seq_length": size["seq_length"], "micro": size["mbs"], "global": size["gbs"]},
        "measured": {"step_s": tokens / size["tokens_per_s_per_gpu"]},
        "notes": line["notes"],
    }


def reference_rows(others=()):
    """All the evidence: both reference files where they are present, and `others`. A result in two counts once."""
    found = []
    if (REFERENCE / "measured.json").is_file():
        found = timed([*published_rows(), *read_rows(REFERENCE / "measured.json")])[0]
    unique = {}
    for one in [*found, *others]:
        batch, precision = one.row["batch"], tuning.precision_of(one.config)
        same_run = one.group, one.row.get("container"), precision, batch["global"], batch["seq_length"]
        unique.setdefault((*same_run, None if "container" in one.row else one.row.get("id", id(one))), one)
    return list(unique.values())


def timed(rows):
    """The rows that can be described, and for each other row, why not."""
    found, skipped = [], {}
    for index, row in enumerate(rows):
        try:
            cfg = config_as_run(row)
            found.append(Timed(row, cfg, workload_of(ModelSpec(cfg), hardware_of(cfg))))
        except ConfigError as error:
            skipped[row.get("id", f"row {index}")] = str(error)
    return found, skipped


def config_as_run(row):
    """The row's config, less what its container's software did not have yet."""
    if "name" not in row.get("model", {}) or "hidden_size" in row["model"]:
        return config_of(row)
    is_kimi, notes = "kimi" in row["model"]["name"].lower(), row.get("notes", "")
    shape = {key: row[key] for key in ("gpu", "num_gpus", "precision", "layout", "batch")}
    cfg = _recipe_config(json.dumps(shape | {"model": {"name": "deepseek_v3"} if is_kimi else row["model"]})).copy()
    model = cfg.model
    can_combine = model.pipeline_model_parallel_size == 1 or is_interleaved(cfg)
    if is_kimi or not had_static_experts(cfg, row.get("container", _STATIC_EXPERTS_SINCE), can_combine):
        without_static_experts(cfg)
    if model.pipeline_model_parallel_layout:
        own = _vendor_layouts(RecipeName.parse(cfg.target.recipe).model).get(pipeline_stages(cfg))
        model.pipeline_model_parallel_layout = own or model.pipeline_model_parallel_layout
    changes = _KIMI_K2 if is_kimi else _WITHOUT_MTP if "no MTP" in notes else PROXY_CHANGES if "proxy" in notes else {}
    for key, value in changes.items():
        cfg.set(key, value)
    if not model.mtp_num_layers and "m" in (model.pipeline_model_parallel_layout or ""):
        model.pipeline_model_parallel_layout = balanced_layout(model.num_layers, 0, pipeline_stages(cfg))
    if "token drop" in notes:
        model.update(moe_expert_capacity_factor=1.0, moe_pad_expert_input_to_capacity=True)
    return cfg


@functools.cache
def _recipe_config(row_text):
    return config_of(json.loads(row_text))


@functools.cache
def _vendor_layouts(model):
    """The pipeline layouts of a model's recipes, by their number of stages. The published tables do not give one."""
    recipes = [catalog.load_recipe(one.name) for one in catalog.list_recipes(model) if not one.variant]
    return {pipeline_stages(cfg): layout for cfg in recipes if (layout := cfg.model.pipeline_model_parallel_layout)}


def had_static_experts(cfg, container, can_combine):
    """Fused experts on a fixed token budget came with container 26.06, for transformers under combined 1F1B."""
    return container >= _STATIC_EXPERTS_SINCE and can_combine and not cfg.model.is_hybrid_model


def without_static_experts(cfg):
    """Go back to dropless experts outside the graphs, and drop the FP8 attention and head that came with the change."""
    model = cfg.model
    if not model.num_moe_experts:
        return
    if model.cuda_graph_impl == "full_iteration":
        tuning.layer_graphs(cfg, "attn", *["mamba"] * model.is_hybrid_model, "moe_router", "moe_preprocess")
        cfg.comm_overlap.update(overlap_moe_expert_parallel_comm=False, delay_wgrad_compute=False)
    if model.moe_flex_dispatcher_backend == "ncclep":
        tuning.dispatch(cfg, "hybridep")
    model.update(use_transformer_engine_op_fuser=False, moe_expert_rank_capacity_factor=None, moe_paged_stash=False)
    model.fp8_output_proj = cfg.mixed_precision.fp8_dot_product_attention = False
