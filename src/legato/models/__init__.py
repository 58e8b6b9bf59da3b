"""Model families. Each ends in a Task."""
