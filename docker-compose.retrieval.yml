# Adds an embedding model and a reranker behind the same router:
# docker compose -f docker-compose.yml -f docker-compose.retrieval.yml up
x-tokenizer: &tokenizer
  extends: { file: docker-compose.yml, service: tokenizer }
  pull_policy: never

x-worker: &worker
  extends: { file: docker-compose.yml, service: worker }
  pull_policy: never

services:
  router:
    command: >-
      router --host=0.0.0.0 --port=8000 --grpc-port=50051
      --tokenizer-address=tokenizer:50052 --worker-address=worker:50053
      --tokenizer-address=embedder-tokenizer:50052 --worker-address=embedder:50053
      --tokenizer-address=reranker-tokenizer:50052 --worker-address=reranker:50053 ${ROUTER_ARGS:-}
    depends_on: [embedder-tokenizer, embedder, reranker-tokenizer, reranker]

  # They run the images that the chat model's services build.
  embedder-tokenizer:
    <<: *tokenizer
    build: !reset null
    command: >-
      tokenizer ${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2} --served-model-name=embedder
      --host=0.0.0.0 --port=50052

  embedder:
    <<: *worker
    build: !reset null
    command: >-
      worker ${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2} --served-model-name=embedder
      --host=0.0.0.0 --port=50053 --device=cpu

  reranker-tokenizer:
    <<: *tokenizer
    build: !reset null
    command: >-
      tokenizer ${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2} --served-model-name=reranker
      --host=0.0.0.0 --port=50052

  reranker:
    <<: *worker
    build: !reset null
    command: >-
      worker ${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2} --served-model-name=reranker
      --host=0.0.0.0 --port=50053 --device=cpu
