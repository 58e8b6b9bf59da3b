"""XTTS v2 (Casanova et al. 2024). Weights keep the names and shapes that they have in Coqui's files."""
