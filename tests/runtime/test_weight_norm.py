"""`logger.log_params_norm`, against the weights of one process."""

import pytest
import torch
from support import same_weights, tiny
from support.runs import on_ranks, trainer

LAYOUTS = {
    "experts": {"model.expert_model_parallel_size": 2},
    "tensor": {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True},
    "pipeline": {"model.pipeline_model_parallel_size": 2},
    "unsharded optimizer": {"optimizer.use_distributed_optimizer": False, "comm_overlap.overlap_param_gather": False},
}


def config():
    cfg = tiny.qwen()
    cfg.logger.log_params_norm, cfg.train.train_iters, cfg.model.share_embeddings_and_output_weights = True, 1, True
    return cfg


@pytest.fixture(scope="module")
def alone():
    with trainer(config()) as started:
        same_weights.set_weights(started)
        logged = started.step().statistics["params norm"]
        with started.gather.completed():
            return logged, torch.cat(
                [weight.flatten() for weight in started.model[0].parameters()]
            ).double().norm().item()


def test_it_is_the_norm_of_the_updated_weights(alone):
    assert alone[0] == pytest.approx(alone[1], rel=1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_weight_counts_once_however_it_is_split(alone, layout):
    cfg = config()
    cfg.target.num_gpus = 2
    for key, value in LAYOUTS[layout].items():
        cfg.set(key, value)
    for (record,) in on_ranks(2, same_weights.train, cfg):
        assert record.statistics["params norm"] == pytest.approx(alone[1], rel=1e-5)
