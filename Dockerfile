# docker build --target cpu -t stoker .
# docker build --target cuda -t stoker:cuda .

FROM python:3.12-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY native native
COPY src src
RUN STOKER_KERNELS=all pip wheel --no-deps --wheel-dir /wheels .

FROM python:3.12-slim-bookworm AS base
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
RUN useradd --create-home stoker && install -d -o stoker /models
ENV HF_HOME=/models STOKER_HOST=0.0.0.0
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["stoker"]

# PyTorch's wheels bring CUDA's libraries, and the container runtime brings the driver. Triton compiles with cc.
FROM base AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir "$(echo /wheels/*.whl)[gpu]"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER stoker

FROM base AS cpu
USER stoker
