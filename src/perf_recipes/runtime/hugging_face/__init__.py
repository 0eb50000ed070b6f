"""Weights to and from Hugging Face's format. Importing this package does not load torch."""

from perf_recipes.runtime.hugging_face.exporting import Exported, export
from perf_recipes.runtime.hugging_face.pretrained import check_pretrained, load_pretrained

__all__ = ["Exported", "check_pretrained", "export", "load_pretrained"]
