"""What the router holds of each live request, which is enough to resume it on another worker."""
