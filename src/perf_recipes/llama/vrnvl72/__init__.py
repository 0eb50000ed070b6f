"""Llama recipes for VRNVL72."""
