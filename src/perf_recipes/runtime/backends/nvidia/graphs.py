"""The loop's part in Transformer Engine's per-layer CUDA graphs.

Megatron-Core's local graphs capture themselves, and a full-iteration graph is a wrapper around the schedule.
"""

from megatron.core import num_microbatches_calculator as calculator
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.backends.base import TrainingParts


class LayerGraphs:
    """Captures once the warm-up steps are done, and frees the graphs at the end."""

    def __init__(self, cfg: ConfigContainer, parts: TrainingParts) -> None:
        self._gather, self._warmup_steps = parts.gather, cfg.model.cuda_graph_warmup_steps
        self._steps_begun, self._hooked = 0, False
        # The helper asks this process-wide calculator how many microbatches it must capture.
        calculator.destroy_num_microbatches_calculator()
        calculator.init_num_microbatches_calculator(
            rank=parts.groups.dp_gtp_remat.rank(),
            global_batch_size=cfg.train.global_batch_size,
            micro_batch_size=cfg.train.micro_batch_size,
            data_parallel_size=parts.groups.dp_gtp_remat.size(),
        )
        self._helper = TECudaGraphHelper(
            model=parts.chunks,
            config=parts.config,
            seq_length=cfg.model.seq_length,
            micro_batch_size=cfg.train.micro_batch_size,
            optimizers=[parts.optimizer],
        )

    def before_step(self) -> None:
        if self._steps_begun == self._warmup_steps:
            self._capture()
        self._steps_begun += 1
        if self._gather.on and self._helper.graphs_created() and not self._hooked:
            # A replay runs no module's forward hook, so each graph must wait for its own parameters.
            self._helper.cuda_graph_set_manual_hooks()
            self._hooked = True

    def _capture(self) -> None:
        was_on = self._gather.on
        self._gather.switch_off(gather_now=False)  # or the gathers themselves would be captured
        self._helper.create_cudagraphs()
        if was_on:
            self._gather.switch_on()

    def close(self) -> None:
        """Graphs that hold NCCL work must go before their process groups, or the exit hangs."""
        if self._helper.graphs_created():
            self._helper.delete_cuda_graphs()
