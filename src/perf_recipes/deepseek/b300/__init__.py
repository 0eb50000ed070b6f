"""DeepSeek-V3 recipes for B300."""
