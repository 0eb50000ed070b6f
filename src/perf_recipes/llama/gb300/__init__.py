"""Llama recipes for GB300."""
