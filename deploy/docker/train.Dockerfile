# The runner. No Beam. torch's wheel brings CUDA and NCCL. torch.compile needs a C++ compiler, and NCCL loads the
# InfiniBand libraries where a node has such a card.
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
# The checkout is mounted and not copied, so the image holds only what pip installs.
RUN --mount=type=bind,target=/src,rw pip install --no-cache-dir -c /src/constraints.txt "/src[train,s3,gcs,tensorboard]"
COPY deploy/configs/*.yaml /src/deploy/configs/
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["runner", "--help"]
