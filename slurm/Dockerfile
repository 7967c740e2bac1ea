# An image for pyxis. BASE is NVIDIA's PyTorch container, which brings torch, Transformer Engine, apex and DALI.
# Release 26.08 has torch 2.14, Triton 3.8 and Transformer Engine 2.18. docs/install.md says how those are tested.
#
#   docker build -f slurm/Dockerfile --build-arg BASE=<NVIDIA's pytorch:26.08-py3> -t k3mega .
#   enroot import -o k3mega.sqsh dockerd://k3mega
ARG BASE
FROM ${BASE}

RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /opt/k3mega/
COPY k3mega /opt/k3mega/k3mega
COPY kernels /opt/k3mega/kernels
COPY recipes /opt/k3mega/recipes
# Pinning what the container was compiled against keeps pip from replacing it, which would break the rest.
RUN pip list --format=freeze | grep -iE '^(torch|triton|numpy)==' >/tmp/keep.txt \
    && pip install --no-cache-dir --constraint /tmp/keep.txt /opt/k3mega \
    && pip show --quiet transformer-engine apex \
    && k3mega --help
