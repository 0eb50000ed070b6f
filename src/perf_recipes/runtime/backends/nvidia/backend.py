"""The NVIDIA backend's layer specs and start-up duties."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import tuning
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variant_specs
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.utils import get_te_version

from perf_recipes.config.layers import has_delta_net
from perf_recipes.errors import ConfigError
from perf_recipes.runtime.backends.base import Backend, StepDuties, TrainingParts
from perf_recipes.runtime.backends.nvidia import userbuffers, weight_shards
from perf_recipes.runtime.backends.nvidia.duties import NvidiaDuties
from perf_recipes.runtime.backends.nvidia.precision import quantization_recipe


class NvidiaBackend(Backend):
    """Trains with every tuned feature that a recipe can ask for."""

    def describe(self) -> str:
        return f"{super().describe()}; Transformer Engine {get_te_version()}"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if not HAVE_TE:  # Megatron-Core hides why, and would fail later on a mock
            try:
                import transformer_engine.pytorch  # noqa: F401
            except Exception as error:
                raise ConfigError(
                    f"Transformer Engine is installed but does not load ({error}). Install a build of it for this "
                    "torch and CUDA, or use --backend portable."
                ) from error
        torch.cuda.set_device(self.device)
        _open_context_for_backward(self.device)
        with contextlib.ExitStack() as undo:
            if self.cfg.get("model.deterministic_mode"):  # or Triton would choose among its kernels by timing them
                tuning.install(deterministic=True)
                undo.callback(tuning.install)
            if self.cfg.model.cuda_graph_impl == "transformer_engine":
                # Autograd remembers the stream of a parameter's first use, and the default one cannot be captured.
                undo.callback(torch.cuda.set_stream, torch.cuda.current_stream())
                torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
            yield
            userbuffers.release(self.cfg)

    def model_settings(self) -> dict[str, Any]:
        return {"transformer_impl": "transformer_engine", "quant_recipe": quantization_recipe(self.cfg)}

    def before_model(self, config: Any, groups: Any) -> None:
        userbuffers.allocate(self.cfg, config)
        weight_shards.configure(self.cfg, config, groups)

    def gpt_specs(self, config: Any, vp_stage: int | None) -> tuple[Any, Any]:
        if has_delta_net(self.cfg):
            decoder = variant_specs.get_transformer_block_with_experimental_attention_variant_spec(config, vp_stage)
            last_layer = variant_specs.get_transformer_layer_with_experimental_attention_variant_spec(config)[-1]
        elif config.num_moe_experts:
            options = {"use_transformer_engine": True, "qk_l2_norm": config.qk_l2_norm}
            decoder = gpt_layer_specs.get_gpt_decoder_block_spec(config, vp_stage=vp_stage, **options)
            # An MTP layer copies the model's last layer, which may be on another stage.
            last_layer = gpt_layer_specs.get_gpt_decoder_layer_specs(config, **options)[-1]
        else:  # only this builder fuses a dense MLP
            decoder = last_layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
                qk_layernorm=config.qk_layernorm,
                qk_l2_norm=config.qk_l2_norm,
                multi_latent_attention=config.multi_latent_attention,
                mla_down_proj_fusion=getattr(config, "mla_down_proj_fusion", False),
                use_te_op_fuser=config.use_transformer_engine_op_fuser,
                use_te_activation_func=config.use_te_activation_func,
                use_grouped_gemm_for_dense_mlp=config.use_grouped_gemm_for_dense_mlp,
            )
        if not config.mtp_num_layers:
            return decoder, None
        return decoder, gpt_layer_specs.get_gpt_mtp_block_spec(config, last_layer, True, vp_stage=vp_stage)

    def hybrid_spec(self, config: Any) -> Any:
        return None  # HybridModel's own default is Transformer Engine's layers around the config's Mamba kernels

    def step_duties(self, parts: TrainingParts) -> StepDuties:
        return NvidiaDuties(self.cfg, parts)


def _open_context_for_backward(device: torch.device) -> None:
    """Autograd's thread for GPU 0 has no CUDA context until it launches a kernel of torch's own.

    From 2.18 on, some of Transformer Engine's kernels call the driver directly, and fail with "invalid device context"
    if they come first there, as a recomputed norm does on a pipeline's first stage.
    """
    with torch.enable_grad():
        torch.ones((), device=device, requires_grad=True).square().backward()  # type: ignore[no-untyped-call]
