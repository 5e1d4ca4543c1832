# docker build -t lit-dreambooth .
# docker run --gpus all -v "$PWD:/job" lit-dreambooth fit --config sd15-lora --data.instance_data photos ...
#
# For a V100, or a driver below 580, add --build-arg TORCH=2.9.1 --build-arg CUDA=12.8.1. See docs/install.md.
# For TPUs, add --build-arg TORCH=2.9.1 --build-arg EXTRAS=tpu,gcs.
ARG CUDA=13.0.1
FROM nvidia/cuda:${CUDA}-base-ubuntu24.04

# torch.compile needs a compiler. torch's own wheel brings the CUDA libraries.
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv python3-dev g++ ca-certificates \
    && rm -rf /var/lib/apt/lists/*

ENV VENV=/opt/lit-dreambooth
ENV PATH=$VENV/bin:$PATH PYTHONUNBUFFERED=1
# Vertex AI and Kubernetes put the driver's libraries here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:$LD_LIBRARY_PATH

WORKDIR /source
COPY pyproject.toml README.md ./
COPY lit_dreambooth lit_dreambooth
COPY configs configs
ARG TORCH=2.13.0
ARG EXTRAS
RUN python3 -m venv "$VENV" && "$VENV/bin/pip" install --no-cache-dir "pip>=26" \
    && "$VENV/bin/pip" install --no-cache-dir "torch==$TORCH" ".[${EXTRAS:-8bit,s3,gcs}]"

WORKDIR /job
ENTRYPOINT ["lit-dreambooth"]
# With no arguments, the settings come from LIT_DREAMBOOTH_* variables.
CMD ["fit"]
