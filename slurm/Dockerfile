# Ithaca with its GPU packages. From the repository's root: docker build -f slurm/Dockerfile -t ithaca .
# docs/clusters.md lists the build arguments, and the driver that each version of CUDA needs.
FROM ubuntu:24.04

# Triton and torch.compile need a compiler and Python's headers; NCCL needs the verbs libraries for InfiniBand.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/ithaca
# MELLANOX_VISIBLE_DEVICES is left to the job script: with it, enroot fails on a node that has no InfiniBand.
ENV PATH=/opt/ithaca/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Torch's wheel brings CUDA, cuDNN, NCCL and Triton, at the versions that it pins. Only the driver is the host's.
ARG TORCH=2.14.1
ARG TORCH_INDEX=
RUN pip install --no-cache-dir "torch==$TORCH" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}

WORKDIR /opt/source
COPY constraints.txt ./
RUN sed --in-place "s/^torch==.*/torch==$TORCH/" constraints.txt

# Its kernels come built. Only its bindings to torch are compiled here, against the headers of torch's own CUDA.
ARG TRANSFORMER_ENGINE=
RUN if [ -n "$TRANSFORMER_ENGINE" ]; then \
        pip install --no-cache-dir --constraint constraints.txt setuptools wheel ninja "cuda-toolkit[nvcc,cccl]" \
        && NVTE_PYTORCH_FORCE_BUILD=TRUE NVTE_BUILD_USE_NVIDIA_WHEELS=1 NVTE_WITH_NCCL_EP=0 \
            pip install --no-cache-dir --constraint constraints.txt --no-build-isolation \
            "transformer-engine[pytorch]==$TRANSFORMER_ENGINE"; \
    fi

COPY pyproject.toml README.md LICENSE ./
COPY parallel_state parallel_state
COPY models models
COPY engine engine
COPY tools tools
COPY configs configs
COPY slurm slurm
RUN pip install --no-cache-dir --constraint constraints.txt ".[wandb,tensorboard,tuning,fp8,flash4,fla]"

# Transformer Engine does not load with the cuBLAS of CUDA 13.0. This comes last, since pip would put that one back.
RUN if [ -n "$TRANSFORMER_ENGINE" ]; then \
        if [ "$(python -c 'import torch; print(torch.version.cuda)')" = 13.0 ]; then \
            pip install --no-cache-dir --no-deps nvidia-cublas==13.4.0.1; \
        fi \
        && python -c "import transformer_engine.pytorch"; \
    fi
WORKDIR /
