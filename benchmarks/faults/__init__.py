"""Small training scripts, each with one planted fault and a fixed twin. None imports Legato.

python -m benchmarks.faults NAME [--fixed]
"""
