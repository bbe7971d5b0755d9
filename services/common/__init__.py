"""What the services share. Nothing here imports a service or torch, and only remote code needs transformers."""
