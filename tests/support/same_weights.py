"""Train from weights that are the same under every parallel layout."""

import zlib

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

from support.runs import trainer


def _whole_tensor(key, shape, dimensions):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
    if dimensions > 1:
        return 0.08 * noise
    return 1 + 0.1 * noise if "norm" in key else 0.05 * noise


@torch.no_grad()
def set_weights(started):
    """Fill each shard from a whole tensor that depends only on its checkpoint key."""
    for chunk in started.model:
        for parameter in chunk.parameters():
            parameter.fill_(torch.nan)
        shards = chunk.module.sharded_state_dict(metadata={"dp_cp_group": started.groups.dp_cp})
        apply_factories(shards)
        for shard in nested_values(shards):
            if isinstance(shard, ShardedTensor) and shard.data.is_floating_point():
                whole = _whole_tensor(shard.key, shard.global_shape, shard.data.dim())
                sizes = (1,) * shard.prepend_axis_num + shard.local_shape
                part = tuple(slice(at, at + size) for at, size in zip(shard.global_offset, sizes, strict=True))
                shard.data.copy_(whole[part].reshape(shard.data.shape))
        missed = [name for name, parameter in chunk.named_parameters() if parameter.isnan().any()]
        assert not missed, f"no checkpoint shard covers {missed}"
    started.optimizer.reload_model_params()


def train(ranks, cfg, device="cpu"):
    """The record of each step."""
    with trainer(cfg, device, ranks) as started:
        set_weights(started)
        return list(started.steps())


def train_from_seed(ranks, cfg):
    """For two configs that split the model alike, and so draw the same weights."""
    with trainer(cfg, "cpu", ranks) as started:
        return list(started.steps())


def figures(records):
    return [{"loss": r.loss, "grad norm": r.grad_norm, **r.other_losses} for r in records]


def train_one_step(cfg, device, fill=set_weights):
    """The starting weights, the batch, its logits, and the step's record and gradients."""
    with trainer(cfg, device) as started:
        fill(started)  # random throughout, norms and expert biases included
        model = started.model[0].module
        weights = {
            name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items() if torch.is_tensor(tensor)
        }
        microbatches = started.data.load(1)
        tokens, labels, positions = (
            torch.cat([microbatch[key] for microbatch in microbatches]) for key in ("tokens", "labels", "position_ids")
        )
        with torch.no_grad():
            logits = None if cfg.model.mtp_num_layers else model(tokens, positions, None)
        record = started.step()
        gradients = {name: weight.main_grad.clone() for name, weight in model.named_parameters()}
    return weights, tokens.cpu(), labels.cpu(), logits, record, gradients
