"""Conformer-S with a CTC head, beside NeMo fed by Lhotse."""

from benchmarks.training import compare

if __name__ == "__main__":
    compare("ctc", steps=28)
