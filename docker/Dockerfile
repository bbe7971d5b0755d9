# One target for each image: router, tokenizer, worker and worker-cuda. Build from the repository's root:
#   docker build -f docker/Dockerfile --target router -t tokenyard-router .
# Each installs its dependencies before the wheel, so that a change of code rebuilds only the last, small layers.

# Any Debian image whose `python` is 3.11 or later, and whose `pip` may install beside it.
ARG BASE=python:3.11-slim-trixie

FROM ${BASE} AS service
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --home-dir /cache tokenyard && install -d -o 10001 -g 10001 /cache
# Older ones lack --group.
RUN pip install 'pip>=25.1'
WORKDIR /app
COPY pyproject.toml docker/ready.py ./
COPY constraints constraints
RUN pip install --constraint constraints/default.txt --group service
# A service writes only under /cache and /tmp, so the rest can be read-only.
ENV HOME=/cache XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface
ENTRYPOINT ["tokenyard"]

FROM ${BASE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /app
COPY . ./
RUN pip wheel --no-deps --wheel-dir dist .
# The package builds even if its kernels do not, but the CPU worker has no torch to fall back on.
RUN python -m zipfile --list dist/*.whl | grep 'backends/cpu/_.*\.so'

FROM service AS router
RUN pip install --constraint constraints/default.txt --group router
COPY --from=wheel /app/dist dist
RUN pip install --no-deps dist/*.whl
USER 10001:10001
EXPOSE 8000 50051
CMD ["router", "--help"]

FROM service AS tokenizer
RUN pip install --constraint constraints/default.txt --group tokenizer
COPY --from=wheel /app/dist dist
RUN pip install --no-deps dist/*.whl
USER 10001:10001
EXPOSE 50052
CMD ["tokenizer", "--help"]

FROM service AS worker
RUN pip install --constraint constraints/default.txt --group worker
COPY --from=wheel /app/dist dist
RUN pip install --no-deps dist/*.whl
USER 10001:10001
EXPOSE 50053
CMD ["worker", "--help"]

# CUDA's libraries come as Python packages, and the driver from the host.
FROM service AS worker-cuda
# cuda12 or cuda13.
ARG EXTRA=cuda12
RUN pip install --constraint constraints/${EXTRA}.txt --group worker-${EXTRA}
COPY --from=wheel /app/dist dist
RUN pip install --no-deps dist/*.whl
# The first is for NVIDIA's container toolkit, and the second for clusters that mount the driver there instead.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 50053
CMD ["worker", "--help"]
