# An image for pipeline steps and their workers. Build it from the top of the checkout:
#
#   docker build --platform linux/amd64 -f deploy/Dockerfile -t REGISTRY/tfx-k8s-trainer:TAG .
#
# Its commands have run on a bare Debian 13, but Docker has not built it.
# It installs no CUDA libraries; for GPUs, see docs/kubeflow.md.

# Debian 13, because ML Metadata's wheels need glibc 2.39. Python 3.11, because TFX brings kfp only below 3.12.
FROM python:3.11-slim-trixie

# Add jax or pytorch here for those frameworks, and any other requirement of your run_fn to PACKAGES.
ARG EXTRAS=kubeflow,gcs,examples
ARG PACKAGES=""

RUN pip install --no-cache-dir uv
COPY pyproject.toml setup.py LICENSE README.md /tmp/source/
COPY tfx_k8s_trainer /tmp/source/tfx_k8s_trainer
# The compiler is for pyfarmhash, which TFX needs and which has no wheel.
# Without bytecode, every step would spend half a minute more on importing TFX.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && uv pip install --system --no-cache --compile-bytecode "/tmp/source[${EXTRAS}]" ${PACKAGES} \
    && apt-get purge --yes --auto-remove g++ && rm -r /tmp/source /var/lib/apt/lists/*

# A number, so that runAsNonRoot can be checked. The pipeline root must be writable by this user or its group.
RUN useradd --create-home --uid 1000 --gid 100 trainer
USER 1000:100
WORKDIR /home/trainer
ENV PYTHONUNBUFFERED=1
