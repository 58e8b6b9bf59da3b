"""Builds the parts of a run from a recipe, and puts them together."""
