"""Llama recipes for H100."""
