"""Degraded masks, and training heads on them."""
