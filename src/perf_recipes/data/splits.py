"""Which part of the data trains the model, and which is held out."""

import re
from typing import Literal

Split = Literal["train", "valid"]
_NUMBER = r"\s*(\d+\.?\d*|\.\d+)\s*"


def shares(text: str) -> tuple[float, float] | None:
    """The fractions for training and validation in "99,1,0"; None if it is not such a split, or trains on nothing."""
    if not re.fullmatch(rf"{_NUMBER}(,{_NUMBER}){{0,2}}", text, re.ASCII):
        return None
    train, valid, test = [*map(float, text.split(",")), 0.0, 0.0][:3]
    total = train + valid + test
    return (train / total, valid / total) if train else None


def documents(text: str, split: Split, count: int) -> range:
    """A split's documents among the `count` of an indexed file, rounded as Megatron-Core rounds them."""
    train, valid = shares(text) or (1.0, 0.0)
    middle = round(train * count)
    return range(middle) if split == "train" else range(middle, round((train + valid) * count))


def sequences(text: str, split: Split, count: int) -> range:
    """A split's sequences among the `count` of a text. Training, and then validation, get one if there is one."""
    train, valid = shares(text) or (1.0, 0.0)
    held_out = int(valid > 0)
    middle = min(max(min(round(train * count), count - held_out), 1), count)
    end = min(max(round((train + valid) * count), middle + held_out), count)
    return range(middle) if split == "train" else range(middle, end)
