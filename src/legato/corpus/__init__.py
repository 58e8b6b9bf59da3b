"""Readers of foreign corpus formats, and audio decoding."""
