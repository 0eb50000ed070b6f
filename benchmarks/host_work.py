"""Count what our loop asks of the GPU in a step beyond a bare Megatron-Core loop, in a rehearsal of the NVIDIA backend.

These are counts and not times. CUDA graphs are off, since they would hide the operations of both loops.
"""

from collections.abc import Callable
from typing import Any

from perf_recipes.rehearsal.processes import run_in_rehearsal
from perf_recipes.resolve import resolve

CASES = {
    "Llama 3 8B": "llama3_8b_pretrain_8gpu_gb300_bf16 -mb 1 -gb 32",
    "Qwen3 30B-A3B": "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16 -mb 1 -gb 32",
}
SHALLOW = "model.num_layers=4 model.cuda_graph_impl=none"


def _bare_step(trainer: Any, batch: dict[str, Any]) -> None:
    """The least that trains: one batch that is already on the GPU, and no loss to report."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward(_: object, model: Any) -> Any:
        losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        return losses, lambda losses: (losses.mean(), {})

    for chunk in trainer.model:
        chunk.zero_grad_buffer()
    trainer.optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None],
        model=trainer.model,
        num_microbatches=trainer.data.num_microbatches,
        seq_length=trainer.cfg.model.seq_length,
        micro_batch_size=trainer.cfg.train.micro_batch_size,
    )
    trainer.optimizer.step()


def count(cfg: Any, backend: Any, ledger: Any) -> dict[str, tuple[int, int, int]]:
    """In the rehearsal's process: the operations, collectives and host reads of each loop's step."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from perf_recipes.runtime.trainer import training

    class Operations(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.count += not operation.is_view
            return operation(*args, **(kwargs or {}))

    def tally(step: Callable[[], object]) -> tuple[int, int, int]:
        ledger.take()
        with Operations() as operations:
            step()
        work = ledger.take()[0]
        return operations.count, work.collective_calls.total(), work.host_reads.total()

    with training(cfg, backend) as trainer:
        trainer.step(), trainer.step()
        batch = trainer.data.load(1)[0]
        return {"ours": tally(trainer.step), "bare": tally(lambda: _bare_step(trainer, batch))}


def main() -> None:
    import host_work  # The rehearsal's process finds the function by this name.

    for name, words in CASES.items():
        counts = run_in_rehearsal(resolve(f"{words} {SHALLOW}".split()).config, 0, host_work.count)
        rows = zip(("operations", "collectives", "host reads"), counts["bare"], counts["ours"], strict=True)
        print(f"{name}: " + ", ".join(f"{bare:,} {what} and {ours - bare:+} of ours" for what, bare, ours in rows))


if __name__ == "__main__":
    main()
