"""Llama recipes for GB200."""
