"""DeepSeek recipes for GB200."""
