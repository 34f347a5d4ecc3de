# One image for Ray's head, its workers and the driver. Build it from the repository's root; see docs/cluster.md.
#
# The default torch brings CUDA and NCCL with it, so the host needs only NVIDIA's driver and container toolkit.
# For an image without them, set TORCH_INDEX to PyTorch's index of CPU wheels.
FROM python:3.11-slim-bookworm

# The CPU kernels and Triton's launcher are compiled on first use. KubeRay's own probes call wget.
# NCCL loads libibverbs and a network card's provider for InfiniBand and RoCE, and without them falls back to TCP.
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install --yes --no-install-recommends g++ wget libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 \
  && rm -rf /var/lib/apt/lists/*

# Not in a virtual environment: KubeRay starts a login shell, which resets PATH.
ARG TORCH_INDEX=""
ENV PIP_NO_CACHE_DIR=1
COPY infra/constraints.txt /opt/constraints.txt
# hadolint ignore=DL3013,DL3042
RUN pip install --constraint /opt/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX" --no-deps} torch
# hadolint ignore=DL3042
RUN --mount=target=/source pip install --constraint /opt/constraints.txt /source

# With this file in its HOME, Ray does not ask the cloud metadata addresses.
RUN useradd --create-home --uid 1000 shardstep && echo '{}' >/home/shardstep/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/shardstep
# A volume that is mounted here takes this folder's owner.
RUN mkdir .cache

# Some clusters mount NVIDIA's driver there, and leave finding it to the image.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 RAY_USAGE_STATS_ENABLED=0
# Weights and compiled kernels stay in that volume, also in a container that runs as root for RDMA.
ENV HOME=/home/shardstep TRITON_CACHE_DIR=/home/shardstep/.cache/triton
EXPOSE 50051 8000
CMD ["shardstep", "serve", "--host", "0.0.0.0", "--http-port", "8000"]
