"""DeepSeek recipes: `common` has the architecture, and `<gpu>/deepseek_v3.py` the recipes."""
