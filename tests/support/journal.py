"""In a rehearsal process: the calls into Megatron-Core and Transformer Engine that the loop makes, in order."""

import functools
import importlib
import itertools

_DDP = "megatron.core.distributed:DistributedDataParallel"
_OPTIMIZER = "megatron.core.optimizer.optimizer:ChainedOptimizer"
_GRAPHS = "megatron.core.transformer.cuda_graphs:TECudaGraphHelper"
_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp"
WATCHED = {
    "backward": "torch:Tensor.backward",
    "barrier": "torch.distributed:barrier",
    "free graph": "megatron.core.full_cuda_graph:FullCudaGraphWrapper.reset_cuda_graph",
    "free dispatcher": "megatron.core.parallel_state:destroy_model_parallel",
    "groups": "megatron.core.parallel_state:initialize_model_parallel",
    "seed": "megatron.core.tensor_parallel:model_parallel_cuda_manual_seed",
    "userbuffers": "transformer_engine.pytorch.module.base:initialize_ub",
    "model": "megatron.core.models.gpt:GPTModel.__init__",
    "bf16 wrapper": "megatron.core.transformer.module:Float16Module.__init__",
    "ddp": f"{_DDP}.__init__",
    "optimizer": f"{_OPTIMIZER}.__init__",
    "zero buffers": f"{_DDP}.zero_grad_buffer",
    "zero optimizer": f"{_OPTIMIZER}.zero_grad",
    "stage mxfp8": "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._copy_main_params_to_param_buffer",
    "forward": f"{_DDP}.forward",
    "plan": "megatron.core.models.gpt:GPTModel.build_schedule_plan",
    "scale loss": f"{_OPTIMIZER}.scale_loss",
    "no sync": f"{_DDP}.no_sync",
    "start reduce": f"{_DDP}.start_grad_sync",
    "finish reduce": f"{_DDP}.finish_grad_sync",
    "start gather": f"{_DDP}.start_param_sync",
    "hook on": f"{_DDP}.enable_forward_pre_hook",
    "hook off": f"{_DDP}.disable_forward_pre_hook",
    "prepare gather": f"{_OPTIMIZER}.prepare_model_params_for_param_sync",
    "update": f"{_OPTIMIZER}.step",
    "update alone": "megatron.core.optimizer.optimizer:MixedPrecisionOptimizer.step",
    "capture": f"{_GRAPHS}.create_cudagraphs",
    "manual hooks": f"{_GRAPHS}.cuda_graph_set_manual_hooks",
    "delete graphs": f"{_GRAPHS}.delete_cuda_graphs",
    "check overflow": "megatron.core.transformer.moe.paged_stash:PagedStashRunner.check_moe_overflow",
    "register": f"{_FSDP}.param_and_grad_buffer:ParamAndGradBuffer.manual_buffer_registration",
    "finalize fsdp 2": f"{_FSDP}.experimental:FsdpContext.finalize_gradients",
}
_ARGUMENTS = {"param_sync", "te_rng_tracker", "shape", "tp_size", "quantization_modes", "mode"}


def _watch(label, target, calls, keywords):
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*args, **kwargs):
        calls.append(label)
        keywords.setdefault(label, {key: str(value) for key, value in kwargs.items() if key in _ARGUMENTS})
        return function(*args, **kwargs)

    setattr(owner, name, call)


def record(cfg, backend, ledger, steps):
    """`setup`, each of `steps` and `end` list calls with repeats folded; `tallies` has each step's counts."""
    import torch
    from megatron.core import tuning

    from perf_recipes.runtime.trainer import training

    calls, journal = [], {"keywords": {}, "steps": [], "tallies": []}
    for label, target in WATCHED.items():
        _watch(label, target, calls, journal["keywords"])

    def take():
        folded = [label for label, _ in itertools.groupby(calls)]
        calls.clear()
        return folded

    with training(cfg, backend) as started:
        journal["setup"] = take()
        journal["on default stream"] = torch.cuda.current_stream() == torch.cuda.default_stream()
        journal["autotuning"] = getattr(tuning.active_policy(), "mode", None)
        journal["wrapper"] = type(started.model[0]).__name__
        journal["weights"] = {type(weight).__name__ for chunk in started.model for weight in chunk.parameters()}
        for _ in range(steps):
            ledger.take()
            started.step()
            journal["steps"].append(take())
            journal["tallies"].append(ledger.take()[0])
    return journal | {"end": take()}
