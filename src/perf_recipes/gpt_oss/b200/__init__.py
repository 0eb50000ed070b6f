"""GPT-OSS recipes for B200."""
