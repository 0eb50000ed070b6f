"""DeepSeek recipes for B200."""
