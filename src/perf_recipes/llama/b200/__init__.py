"""Llama recipes for B200."""
