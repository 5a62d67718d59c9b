# The image of every Ray node, and of MLflow. From the repository's root:
#   docker build --file infra/Dockerfile --tag actorlab .
# torch's wheels bring CUDA's libraries, so the smallest of NVIDIA's images will do.
FROM nvidia/cuda:13.0.3-base-ubuntu24.04

# Triton, which DeepSpeed imports, compiles a stub on a GPU. `ray up` needs ssh and rsync, and KubeRay wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc git libc6-dev openssh-client python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH UV_PYTHON_INSTALL_DIR=/opt/python
# Ubuntu's own Python is older, so uv fetches this one, with its headers.
RUN /opt/uv/bin/uv venv --python 3.14 /opt/venv

# The lock has a layer of its own, so a change to the code does not install 8 GB again.
COPY requirements.lock /src/
RUN /opt/uv/bin/uv pip install --no-cache --compile-bytecode --requirement /src/requirements.lock
COPY . /src
RUN /opt/uv/bin/uv pip install --no-cache --compile-bytecode --constraint /src/requirements.lock /src

ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    DVC_NO_ANALYTICS=1 \
    GX_ANALYTICS_ENABLED=false \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HOME=/home/ubuntu

# The id of a cloud VM's first user too, who owns the token file that `ray up` mounts.
USER 1000:1000
WORKDIR /home/ubuntu
# Without this file, a Ray head asks three clouds' metadata services where it is, even with usage statistics off.
RUN echo '{}' >ray_bootstrap_config.yaml && mkdir .cache .ray
