"""GPT-OSS recipes for B300."""
