"""A container's health check: exits with 0 if the gRPC service at the given HOST:PORT is ready."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
    except grpc.RpcError as error:
        sys.exit(f"no answer: {error.code().name}")
if reply.status != reply.SERVING:
    sys.exit("not ready")
