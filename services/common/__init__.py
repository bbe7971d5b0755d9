"""What the services share. Nothing here imports a service, torch or transformers."""
