"""Document masks, as Megatron-Core's `GPTDataset` defines them: a document ends with its end-of-document token.

Attention is masked by packing: a microbatch becomes one row, whose documents the kernels take as separate sequences.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.packed_seq_params import PackedSeqParams

from perf_recipes.config import ConfigContainer
from perf_recipes.config.documents import ATTENTION, EOD_ID, masks
from perf_recipes.errors import ConfigError

type Array = npt.NDArray[np.int64]

_SAMPLED_DOCUMENTS = 256


def end_of_document(cfg: ConfigContainer) -> int:
    """`tokenizer.eod_id` or, where that is null, the id that the data's documents end with."""
    if cfg.tokenizer.eod_id is not None:
        return cfg.tokenizer.eod_id
    if cfg.dataset.kind != "indexed":
        return cfg.model.vocab_size - 1
    endings = {token: prefix for prefix in cfg.dataset.paths for token in _last_tokens(prefix)}
    if len(endings) != 1:
        found = " and ".join(f"{token} (in {prefix})" for token, prefix in list(endings.items())[:2])
        raise ConfigError(
            f"{masks(cfg)[0]} requires the end-of-document id, but the data's documents end with different tokens, "
            f"such as {found}. Set {EOD_ID}, or prepare the data with an end-of-document token.",
            [EOD_ID, "dataset.paths"],
        )
    return next(iter(endings))


def _last_tokens(prefix: str) -> Iterator[int]:
    """Of evenly spread documents. A document may be stored as several sentences."""
    files = IndexedDataset(prefix)
    bounds = files.document_indices
    for document in np.unique(np.linspace(0, len(bounds) - 2, _SAMPLED_DOCUMENTS, dtype=np.int64)):
        last = int(bounds[document + 1]) - 1
        if last >= bounds[document] and (length := int(files.sequence_lengths[last])):
            yield int(files.get(last, offset=length - 1, length=1)[0])


class DocumentMasks:
    """Works out a step's masks on the host, where the tokens are, so that nothing is read back from the device."""

    def __init__(self, cfg: ConfigContainer) -> None:
        self.eod_id, self._dataset, self._length = end_of_document(cfg), cfg.dataset, cfg.model.seq_length
        # A rank that holds a piece of the packed row cannot cut it back into samples.
        self._holds_samples = not (cfg.model.sequence_parallel and cfg.model.tensor_model_parallel_size > 1)

    def per_token(self, tokens: Array) -> tuple[Array, Array, Array]:
        """Position ids, the loss mask, and each token's document within its microbatch, shaped like `tokens`."""
        ends, places = tokens == self.eod_id, np.broadcast_to(np.arange(self._length), tokens.shape)
        starts = np.roll(ends, 1, -1) | (places == 0)
        restarted = places - np.maximum.accumulate(places * starts, -1)
        documents = starts.reshape(len(tokens), -1).cumsum(-1).reshape(tokens.shape) - 1
        counted = ~ends if self._dataset.eod_mask_loss else np.ones_like(ends)
        return restarted if self._dataset.reset_position_ids else places, counted.astype(np.int64), documents

    def packed(self, on_host: Array, on_device: torch.Tensor) -> Iterator[PackedSeqParams]:
        """For each microbatch, from the documents that `per_token` gave."""
        bounds = [np.concatenate([[0], np.bincount(documents.reshape(-1)).cumsum()]) for documents in on_host]
        host = torch.from_numpy(np.concatenate(bounds).astype(np.int32))
        moved = (host.pin_memory() if on_device.is_cuda else host).to(on_device.device, non_blocking=True)
        for offsets, documents in zip(moved.split_with_sizes(list(map(len, bounds))), on_device.int(), strict=True):
            yield PackedSeqParams(
                qkv_format="thd",
                cu_seqlens_q=(offsets := offsets.clone()),  # kernels want aligned addresses
                cu_seqlens_kv=offsets,
                max_seqlen_q=self._length,  # a bound that never changes, so that kernels are chosen once
                max_seqlen_kv=self._length,
                seq_idx=documents.reshape(1, -1),
                tokens_per_sample=self._length if self._holds_samples else None,
                pad_between_seqs=False,
            )


def whole_sample(cfg: ConfigContainer, device: torch.device) -> PackedSeqParams:
    """A packed row that is one sequence. CUDA graphs take a fixed number of boundaries, so the last is repeated."""
    length, slots = cfg.model.seq_length, cfg.get("model.cuda_graph_thd_max_packed_sequences")
    offsets = torch.tensor([0, *[length] * slots], dtype=torch.int32).to(device)
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=offsets,
        cu_seqlens_kv=offsets.clone(),  # apart, as in a graph, so that warm-up runs the same kernels
        cu_seqlens_q_padded=offsets.clone(),
        cu_seqlens_kv_padded=offsets.clone(),
        max_seqlen_q=length,
        max_seqlen_kv=length,
        pad_between_seqs=False,
    )


def require_packing(chunk: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """A forward hook. A step that drops the boundaries would attend across documents, and across samples too."""
    if not any(isinstance(value, PackedSeqParams) for value in (*args, *keywords.values())):
        raise ConfigError(
            f"{ATTENTION}=true requires forward_step to give the model the documents' boundaries. Pass it "
            'packed_seq_params=batch["packed_seq_params"].',
            ["forward_step", ATTENTION],
        )
