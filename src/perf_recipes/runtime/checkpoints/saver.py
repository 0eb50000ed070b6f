"""Writing checkpoints while training goes on.

Megatron-Core plans the save. Its own asynchronous writer needs nvidia-resiliency-ext 0.7.1 and CUDA, so the files are
written here by torch's writer, from copies on the host, in a thread with a process group of its own.
"""

import datetime
import errno
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as torch_format
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save as write_state

from perf_recipes.config import ConfigContainer, save_config
from perf_recipes.errors import TrainingError
from perf_recipes.runtime.checkpoints import lineage, origin, state, store
from perf_recipes.runtime.run_log import RunLog
from perf_recipes.runtime.trainer import Trainer

_SLOWEST_WRITER = datetime.timedelta(hours=2)
"""How long a rank that has written its share waits for the others. A dead one is for the watchdog to find."""


class _Snapshot(torch_format.TorchDistSaveShardedStrategy):
    """Copies this rank's share to the host, and writes nothing."""

    taken: dict[str, Any]

    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        by_key, *_ = torch_format._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        for key, shards in by_key.items():
            for shard in shards:
                if isinstance(shard, ShardedTensor) and not key.startswith("optimizer."):  # those are copies already
                    values = shard.data.detach()
                    quantized = "dequantize" in vars(type(values))
                    shard.data = (values.dequantize() if quantized else values).to("cpu", copy=True)
        self.taken = torch_format.mcore_to_pyt_state_dict(by_key)


def connect_writers(cfg: ConfigContainer) -> Any:
    """The writing threads' process group. Made at start-up, it fails then and not at the first save, hours later."""
    timeout = datetime.timedelta(minutes=cfg.dist.distributed_timeout_minutes)
    try:
        group: Any = dist.new_group(backend="gloo", timeout=timeout, group_desc="checkpoint_writers")
    except RuntimeError as error:
        raise TrainingError(
            f"Rank {dist.get_rank()} ({socket.gethostname()}) cannot open the gloo connections that checkpoints "
            f"require: {str(error).splitlines()[0]}. Set GLOO_SOCKET_IFNAME to an interface that connects the nodes, "
            f"and raise ulimit -n well above the {dist.get_world_size()} ranks."
        ) from error
    group.set_timeout(max(timeout, _SLOWEST_WRITER))
    return group


class Saver:
    """Saves one checkpoint at a time. Every rank makes the same calls."""

    def __init__(self, trainer: Trainer, folder: Path, log: RunLog, writers: Any = None) -> None:
        self._trainer, self._folder, self._log = trainer, folder, log
        self._first = dist.get_rank() == 0
        self._group = writers
        self._origin: str | None = None
        self._writing: threading.Thread | None = None
        self._failure: BaseException | None = None
        # Now, while the files that the run started from are there.
        parent = lineage.parent_of(trainer.cfg, folder) if self._first else None
        self._lineage = lineage.of_run(trainer.cfg, parent) if self._first else lineage.Lineage()

    def save(self) -> None:
        """Begin to save the trainer as it stands. Without `checkpoint.async_save`, finish too."""
        trainer, step = self._trainer, self._trainer.steps_done
        self._log.event(f"saving checkpoint at iteration {step:7d} to {self._folder}")
        self.wait()
        began, path = time.perf_counter(), store.path_for(self._folder, step)
        self._group = self._group or connect_writers(trainer.cfg)
        snapshot = _Snapshot()
        shared_out = FullyParallelSaveStrategyWrapper(snapshot, trainer.groups.dp_cp)
        try:
            store.hidden(path).mkdir(parents=True, exist_ok=True)
            with trainer.gather.completed():
                dist_checkpointing.save(state.to_save(trainer), str(store.hidden(path)), shared_out)
            if self._first:
                save_config(trainer.cfg, store.hidden(path) / store.CONFIG)
                self._origin = self._origin or origin.describe(trainer.cfg, str(self._log.run_id))
                (store.hidden(path) / origin.NAME).write_text(self._origin, encoding="utf-8")
                self._lineage.write(store.hidden(path))
                self._log.sync()  # a checkpoint's steps are all in the metrics
        except OSError as error:
            raise self._failed(step, error) from None
        manifest = store.Manifest(step, trainer.updates_done, state.layout(trainer), {}, trainer.samples_done)
        self._writing = threading.Thread(target=self._write, args=(snapshot.taken, path, manifest, began), daemon=True)
        self._writing.start()
        if trainer.cfg.checkpoint.async_save:
            self._log.event(f"scheduled an async checkpoint save at iteration {step:7d} to {self._folder}")
        else:
            self.wait()

    def check(self) -> None:
        """Raise if a save has failed."""
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        """Until the last save is whole and visible."""
        if self._writing:
            self._writing.join()
            self._writing = None
        self.check()

    def _write(self, snapshot: dict[str, Any], path: Path, manifest: store.Manifest, began: float) -> None:
        try:
            planner = torch_format.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            writer = FileSystemWriter(store.hidden(path), per_thread_copy_ahead=0)  # or it would use a CUDA stream
            write_state(snapshot, storage_writer=writer, planner=planner, process_group=self._group)
            snapshot.clear()
            self._publish(path, manifest)
        except (OSError, CheckpointException) as error:
            self._failure = self._failed(manifest.step, error)
        except BaseException as error:
            self._failure = error
        else:
            seconds = time.perf_counter() - began
            self._log.event(
                f"successfully saved checkpoint from iteration {manifest.step:7d} to {path} in {seconds:.1f} s"
            )

    def _publish(self, path: Path, manifest: store.Manifest) -> None:
        partial = store.hidden(path)
        mine = [file for file in [partial / f"__{dist.get_rank()}_0.distcp"] if file.exists()]
        everyones: list[Any] | None = [None] * dist.get_world_size() if self._first else None
        dist.gather_object({file.name: store.fingerprint(file) for file in mine}, everyones, group=self._group)
        if everyones:
            for files in everyones:
                manifest.files.update(files)
            for file in partial.iterdir():  # by one rank only: it has a file for each
                if file.name not in manifest.files:
                    manifest.files[file.name] = store.fingerprint(file)
            store.publish(path, manifest)
            store.prune(self._own_checkpoints(), self._trainer.cfg.checkpoint.most_recent_k)
        dist.barrier(self._group)

    def _own_checkpoints(self) -> list[Path]:
        """Other runs may save in the same place. One that names no writer is this run's if it is in its folder."""
        inside = self._folder.resolve() == (self._log.folder / store.FOLDER).resolve()
        writers = (self._log.run_id, None) if inside else (self._log.run_id,)
        return [path for path in store.listed(self._folder) if origin.writer_of(path) in writers]

    def _failed(self, step: int, error: BaseException) -> TrainingError:
        cause = root_cause(error)
        full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
        if self._first:
            shutil.rmtree(store.hidden(store.path_for(self._folder, step)), ignore_errors=True)
        kept = store.listed(self._folder)
        return TrainingError(
            f"The checkpoint of step {step} could not be saved to {self._folder}: "
            + (f"the disk is full ({cause}). " if full else f"{cause}. ")
            + (f"The last checkpoint, {kept[0]}, is intact. " if kept else "There is no earlier checkpoint. ")
            + (
                "Free some space (or lower checkpoint.most_recent_k, which deletes older checkpoints)"
                if full
                else "Fix that error"
            )
            + ", then run the same command again."
        )


def root_cause(error: BaseException) -> BaseException:
    """Torch wraps each rank's error, and its zip writer hides the operating system's behind one of its own."""
    if isinstance(error, CheckpointException):
        causes = [root_cause(failure) for failure, _ in error.failures.values()]
        return next((cause for cause in causes if isinstance(cause, OSError)), causes[0])
    hiding = isinstance(error, RuntimeError) and error.__context__
    return root_cause(hiding) if hiding else error
