"""`--quantize`: a recipe's FP8, MXFP8 or NVFP4 matmuls without Transformer Engine."""
