"""Ranks: starting them, and the gradient exchange between them."""
