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


def differences(reference: str, hypothesis: str, rate: str) -> list[tuple[str, str]]:
    """Both texts in aligned stretches, of words or for "cer" of characters. Either side may be empty."""
    said, heard = (text.split() if rate == "wer" else list(text) for text in (reference, hypothesis))
    join = (" " if rate == "wer" else "").join
    return [
        (join(said[edit.src_start : edit.src_end]), join(heard[edit.dest_start : edit.dest_end]))
        for edit in Levenshtein.opcodes(said, heard)
    ]
