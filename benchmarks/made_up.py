"""A corpus and checkpoints for a machine with no network. Only their sizes are real."""

import json
import string
from pathlib import Path

import numpy as np
import soundfile

import legato

RATE, WORDS, WORDS_PER_SECOND = 16_000, 5000, 2.7


def read_speech_lengths(count: int, random: np.random.Generator) -> np.ndarray:
    """Seconds, much like LibriSpeech's: most clips have 12 to 17, and the rest anything from 2."""
    return np.where(random.random(count) < 0.7, random.uniform(12, 16.7, count), random.uniform(2, 13, count))


def write_corpus(folder: Path, seconds: np.ndarray) -> Path:
    """Pieces of the demo's speech, under texts of made-up words."""
    random, demo = np.random.default_rng(0), Path(legato.__file__).parent / "demo_corpus"
    speech = np.concatenate([soundfile.read(path)[0] for path in sorted(demo.glob("f*.opus"))])
    folder.mkdir(parents=True)
    soundfile.write(folder / "speech.wav", speech, RATE)
    words = [
        "".join(random.choice(list(string.ascii_lowercase), 2 + rank.bit_length() // 3))
        for rank in range(WORDS)
    ]
    odds = 1 / np.arange(1, WORDS + 1)
    with (folder / "clips.jsonl").open("w") as file:
        for length in seconds.round(2).tolist():
            count = max(1, round(length * WORDS_PER_SECOND * random.uniform(0.8, 1.2)))
            text = " ".join(random.choice(words, count, p=odds / odds.sum()))
            offset = round(random.uniform(0, len(speech) / RATE - length), 3)
            row = {"audio_filepath": "speech.wav", "offset": offset, "duration": length, "text": text}
            file.write(json.dumps(row) + "\n")
    return folder / "clips.jsonl"


def write_whisper_small(folder: Path) -> Path:
    """Random weights. Its tokens are bytes, and the rest of the vocabulary is never used."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    marks = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", "transcribe", "notimestamps")]
    tokens = {symbol: number for number, symbol in enumerate([*sorted(ByteLevel.alphabet()), *marks])}
    end, start, _, plain = (tokens[mark] for mark in marks)
    ids = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    network = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=768, **sides, **ids)
    )
    network.generation_config = transformers.GenerationConfig(
        **ids, is_multilingual=False, no_timestamps_token_id=plain
    )
    tokenizer = transformers.WhisperTokenizer(
        tokens, [], additional_special_tokens=marks[1:], pad_token=marks[0]
    )
    for part in network, tokenizer, transformers.WhisperFeatureExtractor():
        part.save_pretrained(folder)
    return folder


def write_wav2vec2_base(folder: Path) -> Path:
    import transformers

    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def write_dvae(source: Path, folder: Path) -> Path:
    """All but untrained. The codes' values do not change the time of a step of XTTS."""
    legato.train("dvae-tiny", source, out=folder, settings={"train.steps": 1}, ranks=1)
    return folder
