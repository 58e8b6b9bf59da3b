"""A LibriSpeech folder as Lhotse's cuts."""

from pathlib import Path
from typing import Any


def read_cuts(source: Path) -> Any:
    from lhotse import CutSet, Recording, SupervisionSegment

    cuts = []
    for transcript in sorted(source.rglob("*.trans.txt")):
        for line in transcript.read_text().splitlines():
            name, text = line.split(maxsplit=1)
            cut = Recording.from_file(transcript.parent / f"{name}.flac").to_cut()
            cut.supervisions = [SupervisionSegment(name, name, 0, cut.duration, text=text.lower())]
            cuts.append(cut)
    return CutSet.from_cuts(cuts)
