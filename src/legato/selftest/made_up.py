"""A corpus and checkpoints for a machine with no network. Only their sizes are real."""

import json
import string
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import legato
from legato.extras import need

RATE = 16_000
WORDS = 5000
WORDS_PER_SECOND = 2.7
HEAD = 64  # the width of one attention head, as in the published models


def read_speech_lengths(count: int, random: np.random.Generator) -> np.ndarray:
    """Seconds, much like LibriSpeech's: most clips have 12 to 17, and the rest anything from 2."""
    return np.where(random.random(count) < 0.7, random.uniform(12, 16.7, count), random.uniform(2, 13, count))


def write_corpus(folder: Path, seconds: np.ndarray, seed: int = 0) -> Path:
    """Pieces of the demo's speech, under texts of made-up words."""
    random = np.random.default_rng(seed)
    speech, _ = soundfile.read(Path(legato.__file__).parent / "demo_corpus" / "f1.opus")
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


def write_whisper(folder: Path, layers: int = 12, width: int = 768, vocabulary: int | None = 51_865) -> Path:
    """Random weights, by default of whisper-small's sizes. Its tokens are bytes; other rows go unused."""
    from tokenizers.pre_tokenizers import ByteLevel

    transformers = need("transformers", "pretrained")
    marks = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", "transcribe", "notimestamps")]
    tokens = {symbol: number for number, symbol in enumerate([*sorted(ByteLevel.alphabet()), *marks])}
    end, start, _, plain = (tokens[mark] for mark in marks)
    ids: dict[str, Any] = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end}
    ids["decoder_start_token_id"] = start
    sizes = {"layers": layers, "attention_heads": width // HEAD, "ffn_dim": 4 * width}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=width, vocab_size=vocabulary or len(tokens), **sides, **ids)
    config.begin_suppress_tokens = None
    network = transformers.WhisperForConditionalGeneration(config)
    network.generation_config = transformers.GenerationConfig(
        **ids, is_multilingual=False, no_timestamps_token_id=plain, max_length=32
    )
    tokenizer = transformers.WhisperTokenizer(
        tokens, [], additional_special_tokens=marks[1:], pad_token=marks[0]
    )
    for part in network, tokenizer, transformers.WhisperFeatureExtractor():
        part.save_pretrained(folder)
    return folder


def write_wav2vec2(folder: Path, layers: int = 12, width: int = 768, channels: int = 512) -> Path:
    """Random weights, by default of wav2vec2-base's sizes."""
    transformers = need("transformers", "pretrained")
    config = transformers.Wav2Vec2Config(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // HEAD,
        intermediate_size=4 * width,
        conv_dim=[channels] * 7,
    )
    transformers.Wav2Vec2Model(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def write_dvae(source: Path, folder: Path) -> Path:
    """All but untrained. The codes' values do not change the time of a step of XTTS."""
    legato.train("dvae-tiny", source, out=folder, settings={"train.steps": 1}, ranks=1)
    return folder
