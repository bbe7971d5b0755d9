"""Builds the gRPC server: the Inference service, health checks and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from ...common.net import rpc
from ...common.net.api_keys import ApiKeys
from ...common.requests.limits import MAX_REQUEST_BYTES
from ...common.settings.router import RouterSettings
from ..requests.inference import Inference
from .service import SERVICE, InferenceService, KeyCheck

# By default gRPC cancels calls once 1,000 wait for the event loop. In a burst they should be served, or told why not.
ROOM_FOR_BURSTS = [(f"grpc.server.max_pending_requests{limit}", 1 << 15) for limit in ("", "_hard_limit")]


def make_server(inference: Inference, status: health.aio.HealthServicer, settings: RouterSettings) -> grpc.aio.Server:
    key_check = KeyCheck(ApiKeys(settings.api_key), inference.telemetry.count_refusal)
    server = grpc.aio.server(
        interceptors=[key_check] if settings.api_key else [],
        options=[
            *rpc.SERVER_OPTIONS,
            *rpc.silence_limits(),
            *ROOM_FOR_BURSTS,
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ],
    )
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    InferenceService(inference).add_to(server)
    rpc.add_reflection(server, SERVICE.full_name)
    return server
