# A NeMo image with this package, and the Megatron-Core that it needs, ahead of the image's own:
#   docker build --build-arg NEMO=nvcr.io/nvidia/nemo:26.10.00 -t perf-recipes .
# Add --platform linux/arm64 for Grace nodes. `launch --image IMAGE --package installed` then fetches nothing.
# The image supplies torch, Transformer Engine, DeepEP, Apex and mamba_ssm, so nothing here may replace them.
ARG NEMO=nvcr.io/nvidia/nemo:26.10.00
FROM ${NEMO}

COPY pyproject.toml README.md LICENSE NOTICE /opt/perf-recipes/
COPY src /opt/perf-recipes/src
COPY scripts/performance /opt/perf-recipes/scripts/performance
RUN python -m pip install --no-cache-dir --no-deps --target /opt/overlay megatron-core==0.21.0 emerging-optimizers==0.3.0 absl-py \
 && python -m pip install --no-cache-dir /opt/perf-recipes

ENV PYTHONPATH=/opt/overlay:${PYTHONPATH}
