"""Nemotron recipes: `common` has the architectures, and `<gpu>/nemotronh.py` the recipes."""
