"""Tuning by measurement: short runs of a recipe and its rivals, each chosen by what the earlier ones showed."""
