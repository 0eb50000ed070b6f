"""GPT-OSS recipes."""
