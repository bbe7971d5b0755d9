# `docker compose up` serves a model on the CPU. docs/deploying.md lists the variables.
name: tokenyard

x-service: &service
  pull_policy: build
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 15s

x-environment: &environment
  VLLM_API_KEY:
  # Empty, and so off, unless it is given or COMPOSE_PROFILES starts Jaeger.
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-${COMPOSE_PROFILES:+http://jaeger:4317}}
  OTEL_EXPORTER_OTLP_PROTOCOL: ${OTEL_EXPORTER_OTLP_PROTOCOL:-grpc}

x-downloads: &downloads
  environment:
    <<: *environment
    TOKENYARD_SERVED_MODEL_NAME:
    HF_TOKEN:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
    AWS_ENDPOINT_URL:
  volumes:
    - cache:/cache
    # For MODEL=/model. A mount cannot be optional, so with no MODEL_DIR it is an empty file.
    - type: bind
      source: ${MODEL_DIR:-/dev/null}
      target: /model
      read_only: true
      bind: { create_host_path: false }

x-health: &health
  interval: 10s
  timeout: 10s
  # Long enough to download a model. The first success ends it.
  start_period: 30m

services:
  router:
    <<: *service
    image: tokenyard-router
    build: { context: ., dockerfile: docker/Dockerfile, target: router }
    command: >-
      router --host=0.0.0.0 --port=8000 --grpc-port=50051
      --tokenizer-address=tokenizer:50052 --worker-address=worker:50053 ${ROUTER_ARGS:-}
    environment: *environment
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:${HTTP_PORT:-8000}:8000
      - ${PUBLISH_ON:-127.0.0.1}:${GRPC_PORT:-50051}:50051
    healthcheck:
      <<: *health
      test: [CMD, python, ready.py, "127.0.0.1:50051"]
    # They may start in any order, but the router must stop first, to finish its streams.
    depends_on: [tokenizer, worker]
    stop_grace_period: 30s

  tokenizer:
    <<: [*service, *downloads]
    image: tokenyard-tokenizer
    build: { context: ., dockerfile: docker/Dockerfile, target: tokenizer }
    command: tokenizer ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --host=0.0.0.0 --port=50052 ${TOKENIZER_ARGS:-}
    healthcheck:
      <<: *health
      test: [CMD, python, ready.py, "127.0.0.1:50052"]

  worker:
    <<: [*service, *downloads]
    image: tokenyard-worker
    build: { context: ., dockerfile: docker/Dockerfile, target: worker }
    command: >-
      worker ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --host=0.0.0.0 --port=50053 --device=cpu ${WORKER_ARGS:-}
    healthcheck:
      <<: *health
      test: [CMD, python, ready.py, "127.0.0.1:50053"]
    # Longer than its --shutdown-timeout, for the answers that no other worker can take. An idle one stops at once.
    stop_grace_period: 620s

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: ["./docker/prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]

  jaeger:
    profiles: [monitoring]
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.15.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

volumes:
  cache:
