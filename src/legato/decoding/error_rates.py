"""Word and character errors, as sums that add up over a corpus."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein


def errors(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Edits and reference length for "wer" and "cer". Spaces count as characters."""
    pairs = list(zip(references, hypotheses, strict=True))
    words = [(reference.split(), hypothesis.split()) for reference, hypothesis in pairs]
    return {"wer": _edits(words), "cer": _edits(pairs)}


def _edits(pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> tuple[float, float]:
    return sum(Levenshtein.distance(*pair) for pair in pairs), sum(len(reference) for reference, _ in pairs)
