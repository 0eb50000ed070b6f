"""GPT-OSS recipes for GB300."""
