"""The libraries that move tensors between ranks, behind one interface: NCCL, RCCL and gloo."""
