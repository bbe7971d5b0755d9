# Moves the worker to NVIDIA GPUs: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  worker:
    image: tokenyard-worker-cuda
    build:
      target: worker-cuda
      args:
        EXTRA: ${EXTRA:-cuda12}
    command: >-
      worker ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --host=0.0.0.0 --port=50053 --device=cuda ${WORKER_ARGS:-}
    # NCCL's ranks meet in /dev/shm, where Docker's default is 64 MB.
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
