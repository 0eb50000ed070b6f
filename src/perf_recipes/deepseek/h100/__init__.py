"""DeepSeek recipes for H100."""
