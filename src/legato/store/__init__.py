"""The packed store: writing it, reading it, and what is derived from it."""
