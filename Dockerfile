# docker build -t jaxvideo .                                    for TPUs
# docker build -t jaxvideo --build-arg EXTRAS=cuda,wandb .      for GPUs, with a tracker
FROM python:3.12-slim

# Process 1 ignores signals that it has no handler for, so tini takes that place and passes them on.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=tpu
COPY pyproject.toml README.md LICENSE /source/
COPY constraints /source/constraints
COPY jaxvideo /source/jaxvideo
RUN pip install --no-cache-dir --constraint /source/constraints/new-jax.txt "/source[${EXTRAS}]"

# Models, and the record of kernels that failed, are kept here. Mount a volume on it.
ENV XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
WORKDIR /work
ENTRYPOINT ["tini", "--", "jaxvideo"]
