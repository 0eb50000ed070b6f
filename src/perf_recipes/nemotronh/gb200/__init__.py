"""Nemotron recipes for GB200."""
