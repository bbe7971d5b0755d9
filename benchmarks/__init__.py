"""Measurements. Each compares figures from one run, and sends traffic only to loopback."""
