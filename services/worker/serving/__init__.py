"""The worker's gRPC service and main loop: routers' streams, credit, admission and quarantine."""
