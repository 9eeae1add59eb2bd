# Ithaca with its GPU packages. From the repository's root: docker build -f slurm/Dockerfile -t ithaca .
FROM ubuntu:24.04

# Triton and torch.compile need a compiler and Python's headers; NCCL needs the verbs libraries for InfiniBand.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/ithaca
ENV PATH=/opt/ithaca/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Torch's wheel brings CUDA, cuDNN, NCCL and Triton, at the versions that it pins. Only the driver is the host's.
RUN pip install --no-cache-dir torch==2.13.0

WORKDIR /opt/source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY parallel_state parallel_state
COPY models models
COPY engine engine
COPY tools tools
COPY configs configs
COPY slurm slurm
RUN pip install --no-cache-dir --constraint constraints.txt ".[wandb,tensorboard,tuning,fp8]"
WORKDIR /
