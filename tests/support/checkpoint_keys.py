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


def rehearsed_fsdp(cfg, backend, ledger):
    """Restore, train and save. Also the steps counted, and the elements that this rank reads and writes."""
    with training(cfg, backend) as started:
        fsdp = state._fsdp_state(started)
        read = sum(entry.data.numel() for entry in fsdp.to_load(started.optimizer).values())
        whole = {name: entry.data for name, entry in fsdp.others.items() if isinstance(entry, ShardedTensor)}
        assert fsdp.module.load_state_dict(whole, strict=False).unexpected_keys == []
        fsdp.restore(started.optimizer, updates=7)
        started.step()
        with started.gather.completed():
            saved = state.to_save(started)
        started.step()
        apply_factories(saved)
        shards = [shard for shard in nested_values(saved) if isinstance(shard, ShardedTensor)]
        steps = {int(group["step"]) for group in started.optimizer.param_groups}
        written = sum(shard.data.numel() for shard in saved["shards"].values())
        return {shard.key: shard.global_shape for shard in shards}, steps, read, written


def rehearsed(cfg, backend, ledger):
    """Also restores the optimizer before its first step, as a resumed run does."""
    with training(cfg, backend) as started:
        optimizer = OptimizerState(started.optimizer, started.model, state.weights(started))
        room = {
            number: {name: entry.data for name, entry in slot.items()} for number, slot in optimizer.to_load().items()
        }
        optimizer.restore(room, updates=7)
        found = shapes(started)
        by_adam = (group for group in started.optimizer.param_groups if group["params"] and "betas" in group)
        return found, {group["step"] for group in by_adam}
