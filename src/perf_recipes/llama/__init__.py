"""Llama recipes: `common` has the architectures, and `<gpu>/llama3.py` the recipes."""
