"""The keys and whole shapes that a trainer would save, on either backend."""

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

from perf_recipes.runtime.checkpoints import state
from perf_recipes.runtime.checkpoints.optimizer_state import OptimizerState
from perf_recipes.runtime.trainer import training


def shapes(started):
    started.step()
    started.evaluate()
    with started.gather.completed():
        saved = state.to_save(started)
    apply_factories(saved)
    return {shard.key: shard.global_shape for shard in nested_values(saved) if isinstance(shard, ShardedTensor)}


def rehearsed(cfg, backend, ledger):
    """Also restores the optimizer before its first step, as a resumed run does."""
    with training(cfg, backend) as started:
        optimizer = OptimizerState(started.optimizer, started.model, state.weights(started))
        room = {
            number: {name: entry.data for name, entry in slot.items()} for number, slot in optimizer.to_load().items()
        }
        optimizer.restore(room, updates=7)
        found = shapes(started)
        return found, {group["step"] for group in started.optimizer.param_groups if group["params"]}
