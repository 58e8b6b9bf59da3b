"""Conformer-S with a transducer head, beside NeMo's modules with torchaudio's loss, fed by Lhotse."""

from benchmarks.training import compare

if __name__ == "__main__":
    compare("transducer", steps=12)
