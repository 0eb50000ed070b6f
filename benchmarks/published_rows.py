"""The config that a published result ran: today's recipe at its sizes, less what its container did not have yet."""

import functools
import json

from measured_rows import config_of

from perf_recipes import catalog, tuning
from perf_recipes.config import balanced_layout
from perf_recipes.config.arithmetic import is_interleaved, pipeline_stages
from perf_recipes.config.layers import layer_symbols
from perf_recipes.config.published import PROXY_CHANGES, published_results
from perf_recipes.tuning import RecipeName

_STATIC_EXPERTS_SINCE = "26.06"
_WITHOUT_MTP = {"model.mtp_num_layers": None}


def published_rows():
    """The catalogue's published results, shaped like the rows of `measured_rows`."""
    for one in published_results():
        yield {
            "id": f"published/{one.container}/{one.model}/{one.gpu}/{one.precision}/gbs{one.global_batch_size}",
            "container": one.container,
            "gpu": one.gpu,
            "num_gpus": one.num_gpus,
            "precision": one.precision,
            "model": {"name": one.model},
            "layout": {key: getattr(one, key) for key in ("tp", "pp", "cp", "ep", "vp", "fsdp")},
            "batch": {"seq_length": one.seq_length, "micro": one.micro_batch_size, "global": one.global_batch_size},
            "measured": {"step_s": one.step_s},
            "notes": f"{one.variant} {one.note}".replace("without MTP", "no MTP"),
        }


def config_as_run(row):
    """The row's config, less what its container's software did not have yet."""
    if "name" not in row.get("model", {}) or "hidden_size" in row["model"]:
        return config_of(row)
    notes = row.get("notes", "")
    shape = {key: row[key] for key in ("gpu", "num_gpus", "precision", "layout", "batch")}
    cfg = _recipe_config(json.dumps(shape | {"model": row["model"]})).copy()
    model = cfg.model
    can_combine = model.pipeline_model_parallel_size == 1 or is_interleaved(cfg)
    if not had_static_experts(cfg, row.get("container", _STATIC_EXPERTS_SINCE), can_combine):
        without_static_experts(cfg)
    if model.pipeline_model_parallel_layout:
        own = _vendor_layouts(RecipeName.parse(cfg.target.recipe).model).get(pipeline_stages(cfg))
        model.pipeline_model_parallel_layout = own or model.pipeline_model_parallel_layout
    changes = _WITHOUT_MTP if "no MTP" in notes else PROXY_CHANGES if "proxy" in notes else {}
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
    return container >= _STATIC_EXPERTS_SINCE and can_combine and "M" not in layer_symbols(cfg)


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
