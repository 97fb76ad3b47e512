# From the repository's root:
#   docker build -f docker/Dockerfile -t swag-dist:cpu .
#   docker build -f docker/Dockerfile -t swag-dist:cuda --build-arg FLAVOUR=cu130 .
# torch's CUDA wheels bring their own libraries, so the host needs only the driver.
FROM python:3.11.7-slim-bookworm

ARG FLAVOUR=cpu
# KubeRay's probes use wget, the cluster launcher ssh and rsync, torch.compile g++, and NCCL ibverbs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        dataset-fashion-mnist g++ ibverbs-providers libcap2-bin openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*
# For lift-memlock. Kubernetes gives a user other than root a capability only through a file that has it.
RUN install -D /usr/bin/prlimit /usr/local/libexec/prlimit \
    && setcap cap_sys_resource=ep /usr/local/libexec/prlimit
# For AWS, --build-arg EFA=latest adds libfabric and its plugin for NCCL.
ARG EFA=""
RUN if [ -n "$EFA" ]; then \
        apt-get update \
        && wget -qO- "https://efa-installer.amazonaws.com/aws-efa-installer-${EFA}.tar.gz" | tar -xz -C /tmp \
        && (cd /tmp/aws-efa-installer && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify) \
        && rm -rf /tmp/aws-efa-installer /var/lib/apt/lists/*; \
    fi

WORKDIR /opt/swag-dist
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch \
    --index-url "https://download.pytorch.org/whl/${FLAVOUR}"
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY swag_dist swag_dist
COPY docker/lift-memlock docker/link-cudart docker/restart-ray /usr/local/bin/
RUN if [ -n "$EFA" ]; then link-cudart /opt/cudart; fi
# boto3 is for the AWS autoscaler. The others serve the MLflow server of compose.yaml.
RUN pip install --no-cache-dir --constraint constraints.txt ".[optuna,serve,text]" "mlflow[auth]" boto3 psycopg2-binary

RUN useradd --create-home --uid 1000 swag
USER 1000
WORKDIR /home/swag
# The cluster launcher mounts the token in ~/.ray, and takes ~ to be /root unless HOME is set here.
RUN mkdir .ray
# GKE mounts the driver in /usr/local/nvidia.
ENV HOME=/home/swag \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:/opt/cudart \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled: \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
CMD ["swag-dist", "--help"]
