"""DeepSeek recipes for VRNVL72."""
