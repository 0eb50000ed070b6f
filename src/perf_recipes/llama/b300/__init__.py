"""Llama recipes for B300."""
