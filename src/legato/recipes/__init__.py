"""The recipe schema, the shipped recipes, and reading them."""
