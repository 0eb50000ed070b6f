"""Nemotron recipes for B200."""
