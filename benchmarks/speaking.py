"""Whether the synthesisers really speak: a recogniser transcribes what they say."""

import argparse
import subprocess
import sys
from pathlib import Path

import legato
from benchmarks.commands import run_legato
from benchmarks.common import announce, print_table, scratch
from legato.corpus.audio import resample
from legato.decoding.error_rates import errors
from legato.progress import clock
from legato.store.packing import open_source

MAKER = Path(__file__).parent.parent / "scripts" / "make_demo_corpus.py"
RECIPES = "tacotron2-tiny", "tacotron-tiny", "xtts-tiny"


def word_error_rate(recogniser, clips, hear) -> float:
    """`hear` gives the samples for a clip, and their rate."""
    heard = (recogniser.transcribe(resample(*hear(clip), recogniser.sample_rate)) for clip in clips)
    counts = [errors(clip.text, text)["wer"] for clip, text in zip(clips, heard, strict=True)]
    return sum(wrong for wrong, _ in counts) / sum(words for _, words in counts)


def spoken_error_rate(run: Path, recogniser, corpus: Path, split: str) -> float:
    """XTTS imitates a training clip of the same speaker, so it never hears the sentence."""
    voice, clips = legato.load(run), list(open_source(corpus / f"{split}.jsonl"))
    references = {clip.speaker: clip for clip in open_source(corpus / "train.jsonl")}

    def say(clip):
        if voice.task.settings.family == "xtts":
            return voice.speak(
                clip.text, references[clip.speaker].audio(), voice_rate=16_000
            ), voice.sample_rate
        return voice.speak(clip.text, speaker=clip.speaker), voice.sample_rate

    return word_error_rate(recogniser, clips, say)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    chosen = parser.parse_args().only
    announce("Unseen sentences in two synthetic voices, heard by the demo's recogniser", "torch")
    with scratch() as folder:
        making = "--out", (corpus := folder / "corpus"), "--voices", "m3", "f3", "--clips", "600"
        subprocess.run([sys.executable, MAKER, *making], check=True, stdout=sys.stderr)
        run_legato("demo", "--out", folder / "demo")
        recogniser, test = legato.load(folder / "demo"), list(open_source(corpus / "test.jsonl"))
        rows = [
            ["the recordings", "", f"{word_error_rate(recogniser, test, lambda x: (x.audio(), 16_000)):.1%}"]
        ]
        data = "--train", corpus / "train.jsonl", "--valid", corpus / "valid.jsonl"
        for name in chosen:
            seconds, init = 0.0, ()
            if name == "xtts-tiny":
                init = "--init", folder / "dvae"
                seconds = run_legato("train", "dvae-tiny", *data, "--out", init[1]).seconds
            seconds += run_legato("train", name, *data, *init, "--out", folder / name).seconds
            rows.append(
                [name, clock(seconds), f"{spoken_error_rate(folder / name, recogniser, corpus, 'test'):.1%}"]
            )
    print_table(["Speech of", "Training", "WER"], rows)


if __name__ == "__main__":
    main()
