"""GPT-OSS recipes for Vera Rubin NVL72."""
