"""The loop and what hangs on it. It knows tasks, never a particular model."""
