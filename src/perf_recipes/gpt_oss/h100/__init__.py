"""GPT-OSS recipes for H100."""
