"""GPT-OSS recipes for GB200."""
