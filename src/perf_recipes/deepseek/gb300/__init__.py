"""DeepSeek recipes for GB300."""
