"""From the bytes of a request's body to its validated fields."""
