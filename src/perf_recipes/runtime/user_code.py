"""What `train` takes beyond a config: callbacks, a forward step and a dataset."""

import copy
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.config.documents import EOD_ID, masks
from perf_recipes.data.splits import Split
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import Resolution
from perf_recipes.runtime.callbacks import accepts, checked_callbacks
from perf_recipes.runtime.forward import ForwardStep

_SPLITS = ("train", "valid")


class UserSamples:
    """A user's dataset, with each sample checked as it is read. One that has a length is cycled."""

    def __init__(self, source: Any, name: str, cfg: ConfigContainer) -> None:
        self.source, self._name = source, name
        self._tokens, self._vocab_size = cfg.model.seq_length + 1, cfg.model.vocab_size
        if isinstance(source, str | bytes) or not hasattr(source, "__getitem__"):
            raise self._error(
                f"{name} is a {type(source).__name__}, which does not give samples by number. Pass a list, an array or "
                "a map-style torch Dataset; for files, set dataset.paths instead."
            )
        self.length = len(source) if isinstance(source, Sized) else None
        if self.length == 0:
            raise self._error(f"{name} is empty. Give it at least one sample.")
        self[0]

    def __getitem__(self, number: int) -> Any:
        import numpy as np

        index = number % self.length if self.length else number
        where = f"Sample {index} of {self._name}"
        try:
            sample = self.source[index]
        except LookupError as error:
            raise self._error(
                f"{where} is missing ({error!r}). Number the samples from 0, and define __len__ if they end."
            ) from error
        try:
            ids = np.asarray(sample.detach().cpu() if hasattr(sample, "detach") else sample)
        except (ValueError, TypeError):
            ids = np.asarray(None)
        if ids.shape != (self._tokens,):
            found = f"has shape {ids.shape}" if ids.ndim else f"is a {type(sample).__name__}"
            raise self._error(
                f"{where} {found}, but must be {self._tokens} token ids: model.seq_length={self._tokens - 1}, and one "
                "more for the last label."
            )
        if ids.dtype.kind not in "iu":
            raise self._error(f"{where} holds {ids.dtype} values. Token ids must be integers.")
        if (low := ids.min()) < 0 or ids.max() >= self._vocab_size:
            raise self._error(
                f"{where} contains token id {low if low < 0 else ids.max()}, which is outside "
                f"model.vocab_size={self._vocab_size}. Set that to the vocabulary size of the data's tokenizer."
            )
        return ids

    @staticmethod
    def _error(message: str) -> ConfigError:
        return ConfigError(message, ["dataset"])


@dataclass(frozen=True, slots=True)
class UserCode:
    """By default there is none."""

    callbacks: tuple[object, ...] = ()
    forward_step: ForwardStep | None = None
    datasets: Mapping[Split, UserSamples] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, cfg: ConfigContainer, callbacks: Sequence[object], forward_step: ForwardStep | None, dataset: Any
    ) -> "UserCode":
        """Raises `ConfigError` for what the run could not use."""
        if forward_step is not None:
            _check_forward_step(cfg, forward_step)
        return cls(checked_callbacks(callbacks), forward_step, {} if dataset is None else _datasets(cfg, dataset))

    def describe(self) -> dict[str, str]:
        """Each part that is in use, for the log and the run folder."""
        parts = {
            "callbacks": ", ".join(map(_name, self.callbacks)),
            "forward_step": _name(self.forward_step) if self.forward_step else "",
            "dataset": ", ".join(
                f"{_name(samples.source)}{f' of {samples.length:,} samples' if samples.length else ''} ({split})"
                for split, samples in self.datasets.items()
            ),
        }
        return {part: words for part, words in parts.items() if words}


def following_dataset(resolution: Resolution, user: UserCode) -> Resolution:
    """A dataset with no validation samples turns an inherited evaluation off. The argument is left alone."""
    if not user.datasets or "valid" in user.datasets or resolution.config.train.eval_interval is None:
        return resolution
    resolution = copy.deepcopy(resolution)
    resolution.absorb_assignments()
    if keys := [key for key in ("train.eval_interval", "train.eval_iters") if resolution.is_typed(key)]:
        raise ConfigError(
            f"{keys[0]} is set, but the dataset has no validation samples. Pass "
            f'dataset={{"train": ..., "valid": ...}}, or leave {keys[0]} out.',
            ["dataset", *keys],
        )
    resolution.adapt("train.eval_interval", None, "the dataset has no validation samples")
    resolution.mark()
    return resolution


def _check_forward_step(cfg: ConfigContainer, step: ForwardStep) -> None:
    if not accepts(step, None, None):
        raise ConfigError(
            "forward_step must be a function (data_iterator, model) -> (output, loss_func), as in Megatron-Core.",
            ["forward_step"],
        )
    key = "comm_overlap.overlap_moe_expert_parallel_comm"
    if cfg.get(key) and not accepts(step, None, None, return_schedule_plan=True):
        raise ConfigError(
            f"{key}=true calls forward_step with return_schedule_plan=True, which {_name(step)} does not take. Add "
            f"that parameter and pass it on to the default forward_step, or set {key}=false.",
            ["forward_step", key],
        )


def _datasets(cfg: ConfigContainer, dataset: Any) -> dict[Split, UserSamples]:
    if cfg.dataset.kind != "mock":
        raise ConfigError(
            f"A dataset was passed to train, and the config names one too (dataset.kind={cfg.dataset.kind}). Keep one.",
            ["dataset", "dataset.kind"],
        )
    if (keys := masks(cfg)) and cfg.tokenizer.eod_id is None:
        raise ConfigError(f"{keys[0]} requires the id that ends the dataset's documents. Set {EOD_ID}.", [EOD_ID])
    if not (isinstance(dataset, Mapping) and any(isinstance(key, str) for key in dataset)):
        return {"train": UserSamples(dataset, "the dataset", cfg)}
    if "train" not in dataset or dataset.keys() - set(_SPLITS):
        raise ConfigError(
            f'The dataset has the keys {", ".join(map(repr, dataset))}. Use "train" and, for validation, "valid".',
            ["dataset"],
        )
    return {split: UserSamples(samples, f'dataset["{split}"]', cfg) for split, samples in dataset.items()}


def _name(thing: object) -> str:
    return str(getattr(thing, "__qualname__", type(thing).__qualname__))
