version: v2
lint:
  use: [STANDARD]
  except:
    # The services are called Inference, Tokenizer and Worker.
    - SERVICE_SUFFIX
    # Streams carry frames, and are named for them. The router passes some messages on unchanged.
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - RPC_REQUEST_RESPONSE_UNIQUE
breaking:
  use: [FILE]
