"""A process group with no other members: collectives are entered in the ledger and move nothing."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from perf_recipes.rehearsal.gpu import values
from perf_recipes.rehearsal.gpu.memory import is_meta
from perf_recipes.rehearsal.ledger import LEDGER, Collective, Transfer
from perf_recipes.runtime.ranks import Ranks

_c10d: Any = torch._C._distributed_c10d
_NAMES = {"allgather": "all_gather", "allreduce": "all_reduce", "alltoall": "all_to_all"}
_KINDS = ("reduce_scatter", "all_gather", "all_reduce", "all_to_all", "broadcast", "barrier", "send", "recv")
_AWAITED = [""]
_SHAPE: list[int] = []


def group_name(group: Any) -> str:
    """Megatron-Core's name of a group, shortened: EXPERT_MODEL_PARALLEL_GROUP is expert_model_parallel."""
    return "world" if group.group_desc == "default_pg" else str(group.group_desc).lower().replace("_group", "")


def enter(op: str, group: Any, size: int, *details: Any) -> None:
    """Enter a collective of `size` bytes. In a group of one, nothing leaves the GPU."""
    if group.size() > 1:
        LEDGER.communicated(Collective(op, group_name(group), group.size()), size, *details)


def _work(awaited: str) -> Any:
    """Torch hands its caller another object for the same work, so what it stands for travels as a number."""
    if awaited not in _AWAITED:
        _AWAITED.append(awaited)
    work = _c10d.FakeWork()
    work.seq_id = _AWAITED.index(awaited)
    return work


def _wait(work: Any, *timeout: Any, **options: Any) -> bool:
    if awaited := _AWAITED[work.seq_id]:
        LEDGER.issued("wait", f"for {awaited}")
    return True


def run(func: Any, args: Any, kwargs: Any) -> Any:
    """Stand in for one of torch's c10d ops."""
    if func.namespace != "c10d":
        raise NotImplementedError(f"The rehearsal cannot simulate {func}.")
    name = func.__name__.partition(".")[0]
    for short, full in _NAMES.items():
        name = name.replace(short, full)
    op = next((kind for kind in _KINDS if kind in name), name.strip("_"))
    position = next(index for index, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
    group = _c10d.ProcessGroup.unbox(args[position])
    buffers = [tree_leaves(arg) for arg in args[:position]]
    sizes = [sum(tensor.nbytes for tensor in tensors) for tensors in buffers]
    if name == "all_gather_":  # into a list, whose parts NCCL lets be unequal
        _check_sizes(op, [buffers[0][group.rank()].nbytes, sizes[1]], 1)
    else:
        _check_sizes(op, sizes, group.size())
    enter(
        op, group, 0 if op == "barrier" else max(sizes), *([] if op == "barrier" else [buffers, args[position + 1 :]])
    )
    if op in ("send", "recv"):
        peer = dist.get_global_rank(group, args[position + 1])
        LEDGER.tally.transfers.append(Transfer("send" if op == "send" else "recv", peer, group_name(group), sizes[0]))
    if op == "recv" and (received := buffers[0][0]).dtype == torch.int64 and received.shape == (3,):
        values.write(received, _SHAPE)  # with packed rows, a stage sends each tensor's shape ahead of it
    if op == "all_gather" and len(buffers[0]) == 1 and is_meta(buffers[1][0]) and values.is_known(buffers[1][0]):
        gathered, own = buffers[0][0], values.read(buffers[1][0])
        values.write(gathered, own.flatten().repeat(group.size()).view(gathered.shape))  # the others are like this one
    work = _work(f"{op} in {group_name(group)}" if group.size() > 1 else "").boxed()
    returns = len(func._schema.returns)
    return (*args[: returns - 1], work) if returns > 1 else work if returns else None


def _check_sizes(op: str, sizes: list[int], ranks: int) -> None:
    if op == "all_gather" and sizes[0] != sizes[1] * ranks:
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    if op == "reduce_scatter" and sizes[1] != sizes[0] * ranks:
        raise ValueError("input tensor must be the same size as output size times world size")


def _gather_objects(gathered: list[Any], own: Any, group: Any = None, **options: Any) -> None:
    """The others are like this rank, but for a list of sizes: FSDP adds up its uneven shards', so theirs are empty."""
    LEDGER.issued("collective", "all_gather_object")
    is_shape = isinstance(own, list) and all(isinstance(size, int) for size in own)
    gathered[:] = [[0] * len(own) if is_shape else own] * len(gathered)
    gathered[dist.get_rank(group)] = own


def _broadcast_objects(objects: list[Any], *args: Any, **options: Any) -> None:
    """The source is like this rank. FSDP's other tensor-parallel ranks bring nothing, and await its random state."""
    LEDGER.issued("collective", "broadcast_object_list")
    if objects == [None] and (random_state := sys._getframe(1).f_globals.get("_get_rng_state_dict")):
        objects[0] = random_state()


def install() -> None:
    """Make every new group a fake one, with the methods that libraries expect of NCCL's."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend)

    real_new_group: Any = dist.new_group

    def new_group(ranks: Any = None, timeout: Any = None, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        if ranks is None or dist.get_rank() in ranks:
            urgent = getattr(kwargs.get("pg_options"), "is_high_priority_stream", False)
            members = tuple(range(dist.get_world_size()) if ranks is None else ranks)
            LEDGER.issued("group", str(kwargs.get("group_desc")), backend or "nccl", members, urgent)
        return real_new_group(ranks, timeout, None, *args, **kwargs | {"pg_options": None})

    for module in (dist, dist.distributed_c10d):
        vars(module).update(new_group=new_group, all_gather_object=_gather_objects)
        vars(module).update(broadcast_object_list=_broadcast_objects)
    _c10d.ProcessGroup._start_coalescing = lambda *args: None
    _c10d.ProcessGroup._end_coalescing = lambda *args: _work("a batch of collectives")
    _c10d.FakeWork.wait = _wait
    backend = _c10d.Backend
    backend._comm_ptr = lambda self: 1
    backend.register_mem_pool = lambda *args, **kwargs: LEDGER.used("nccl.register_mem_pool")
    backend.deregister_mem_pool = lambda *args, **kwargs: None


def join(ranks: Ranks, shape: list[int]) -> None:
    """Start the job's process group, whose other pipeline stages send tensors of this shape."""
    _SHAPE[:] = shape
    dist.init_process_group("fake", rank=ranks.rank, world_size=ranks.world_size, store=_c10d.HashStore())
