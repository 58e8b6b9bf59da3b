"""The same four clips, written out in every format that Legato reads."""

import csv
import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import soundfile
from synthetic import RATE, tone

TEXTS = ["the kettle is on", "well, it's late; café", 'she said "no" twice', "007"]
NAMES = [f"u{number}" for number in range(len(TEXTS))]
SECONDS = [1.25, 2.5, 1.5, 0.75]
AUDIO = [np.rint(tone(300 + 200 * n, seconds) * 32768).astype(np.int16) for n, seconds in enumerate(SECONDS)]
CLIPS = list(zip(NAMES, SECONDS, TEXTS, strict=True))
STARTS = np.cumsum([0, *SECONDS]).tolist()
WRITERS = {}


def writes(format):
    def register(writer):
        WRITERS[writer.__name__] = format, writer
        return writer

    return register


def put(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def put_csv(path, rows, separator=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)
    return path


def put_audio(folder, suffix=".wav"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, samples in zip(NAMES, AUDIO, strict=True):
        soundfile.write(
            folder / f"{name}{suffix}", samples, RATE, format="FLAC" if suffix != ".wav" else None
        )


def put_talk(folder):
    """All clips in the second channel of one recording."""
    talk = np.concatenate(AUDIO)
    soundfile.write(folder / "talk.wav", np.stack([talk[::-1], talk], 1), RATE)


def put_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def encoded(samples):
    soundfile.write(file := io.BytesIO(), samples, RATE, format="FLAC")
    return file.getvalue()


def dumps(**record):
    return json.dumps(record, ensure_ascii=False)


@writes("coqui-stt")
def coqui_stt(folder):
    put_audio(folder / "clips")
    rows = [(f"clips/{name}.wav", round(44 + 32000 * seconds), text) for name, seconds, text in CLIPS]
    return put_csv(folder / "train.csv", [("wav_filename", "wav_filesize", "transcript"), *rows])


@writes("tensorflowasr")
def tensorflowasr(folder):
    put_audio(folder)
    rows = [f"{folder}/{name}.wav\t{seconds:.2f}\t{text}" for name, seconds, text in CLIPS]
    return put(folder / "transcripts.tsv", ["PATH\tDURATION\tTRANSCRIPT", *rows])


@writes("wav2letter")
def wav2letter(folder, unit=1000):
    put_audio(folder, ".flac")
    return put(folder / "train.lst", [f"{n} {folder}/{n}.flac {s * unit} {text}" for n, s, text in CLIPS])


@writes("wav2letter")
def wav2letter_in_seconds(folder):
    return wav2letter(folder, unit=1)


@writes("ljspeech")
def ljspeech(folder):
    put_audio(folder / "wavs")
    return put(folder / "metadata.csv", [f"{name}|{text.capitalize()}|{text}" for name, _, text in CLIPS])


@writes("ljspeech")
def thorsten(folder):
    put_audio(folder / "wavs")
    return put(folder / "metadata.csv", [f"{name}|{text}" for name, _, text in CLIPS])


@writes("ljspeech")
def mozilla(folder):
    put_audio(folder / "wavs")
    return put(folder / "metadata.txt", [f"{text}|{name}.wav" for name, _, text in CLIPS])


@writes("ljspeech")
def piper(folder):
    put_audio(folder / "wav")
    return put(folder / "metadata.csv", [f"{name}|anna|{text}" for name, _, text in CLIPS])


@writes("coqui-tts")
def xtts(folder):
    put_audio(folder / "wavs")
    rows = [(f"wavs/{name}.wav", text, "anna") for name, _, text in CLIPS]
    return put_csv(folder / "metadata_train.csv", [("audio_file", "text", "speaker_name"), *rows], "|")


@writes("nemo")
def nemo(folder):
    put_audio(folder)
    return put(folder / "m.json", [dumps(audio_filepath=f"{n}.wav", duration=s, text=t) for n, s, t in CLIPS])


@writes("nemo")
def nemo_tarred(folder):
    put_tar(
        folder / "audio_0.tar", [(f"_data_{n}.flac", encoded(a)) for n, a in zip(NAMES, AUDIO, strict=True)]
    )
    rows = [
        dumps(audio_filepath=f"_data_{name}.flac", shard_id=0, text=text, id=name) for name, _, text in CLIPS
    ]
    return put(folder / "tarred_audio_manifest.json", rows)


def recording():
    source = {"type": "file", "channels": [0, 1], "source": "talk.wav"}
    return {"id": "talk", "sources": [source], "sampling_rate": RATE, "duration": STARTS[-1]}


def supervisions(shift=0.0):
    return [
        {
            "id": n,
            "recording_id": "talk",
            "start": start - shift,
            "duration": s,
            "channel": 1,
            "text": t,
            "speaker": "anna",
        }
        for (n, s, t), start in zip(CLIPS, STARTS, strict=False)
    ]


@writes("lhotse")
def lhotse_cuts(folder):
    put_talk(folder)
    cut = {"id": "c", "start": 1.0, "duration": 4.0, "channel": 1, "type": "MonoCut"}
    return put(folder / "cuts.jsonl", [dumps(**cut, supervisions=supervisions(1.0), recording=recording())])


@writes("lhotse")
def lhotse_pair(folder):
    put_talk(folder)
    for kind, rows in {"recordings": [recording()], "supervisions": supervisions()}.items():
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"x_{kind}_train.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    return folder / "x_recordings_train.jsonl.gz"


@writes("kaldi")
def kaldi(folder):
    put_talk(folder)
    put(folder / "wav.scp", ["talk sox talk.wav -t wav - remix 2 |"])
    ends = [*STARTS[1:-1], -1]
    put(
        folder / "segments",
        reversed([f"{n} talk {a} {b}" for n, a, b in zip(NAMES, STARTS, ends, strict=False)]),
    )
    put(folder / "utt2spk", [f"{name} anna" for name in NAMES])
    return put(folder / "text", [f"{name} {text}" for name, _, text in CLIPS])


@writes("common-voice")
def common_voice(folder):
    put_audio(folder / "clips", ".mp3")
    rows = [f"anna\t{name}.mp3\ta1b2\t{text}\t\t2\t0\t\t" for name, _, text in CLIPS]
    return put(
        folder / "train.tsv",
        [
            "client_id\tpath\tsentence_id\tsentence\tsentence_domain\tup_votes\tdown_votes\tage\tsegment",
            *rows,
        ],
    )


@writes("common-voice")
def common_voice_1(folder):
    put_audio(folder / "clips", ".mp3")
    rows = [("anna", name, text, 2) for name, _, text in CLIPS]
    return put_csv(folder / "train.tsv", [("client_id", "path", "sentence", "up_votes"), *rows], "\t")


@writes("common-voice")
def spontaneous(folder):
    put_audio(folder / "audios", ".mp3")
    rows = [f"anna\t{name}.mp3\t{seconds * 1000}\tWhy?\t{text}\ttrain" for name, seconds, text in CLIPS]
    return put(
        folder / "ss-corpus-en.tsv",
        ["client_id\taudio_file\tduration_ms\tprompt\ttranscription\tsplit", *rows],
    )


@writes("librispeech")
def librispeech(folder):
    put_audio(folder / "19", ".flac")
    put(folder / "19" / "19-198.alignment.txt", ['u0 ",THE" "0.1,0.4"'])
    return put(folder / "19" / "19-198.trans.txt", [f"{name} {text}" for name, _, text in CLIPS])


@writes("audiofolder")
def audiofolder(folder):
    put_audio(folder / "data")
    rows = [(f"data/{name}.wav", text) for name, _, text in CLIPS]
    return put_csv(folder / "metadata.csv", [("file_name", "transcription"), *rows])


@writes("parquet")
def parquet(folder):
    soundfile.write(folder / "u1.flac", AUDIO[1], RATE)
    audio = [{"bytes": None if n == 1 else encoded(a), "path": f"u{n}.flac"} for n, a in enumerate(AUDIO)]
    table = pa.table({"file": ["/gone.flac"] * 4, "audio": audio, "sentence": TEXTS})
    pyarrow.parquet.write_table(table, folder / "train-00000-of-00001.parquet", row_group_size=3)
    return folder / "train-00000-of-00001.parquet"


@writes("parquet")
def parquet_arrays(folder):
    audio = [{"array": samples / 32768, "sampling_rate": RATE} for samples in AUDIO]
    pyarrow.parquet.write_table(pa.table({"id": NAMES, "audio": audio, "text": TEXTS}), folder / "a.parquet")
    return folder / "a.parquet"


@writes("webdataset")
def webdataset(folder):
    pairs = [
        [(f"en/{n}.flac", encoded(a)), (f"en/{n}.txt", t.encode())]
        for n, a, t in zip(NAMES, AUDIO, TEXTS, strict=True)
    ]
    return put_tar(folder / "s-000.tar", [member for pair in pairs for member in pair])


@writes("webdataset")
def webdataset_unsorted(folder):
    members = [(f"{name}.flac", encoded(samples)) for name, samples in zip(NAMES, AUDIO, strict=True)]
    members += [(f"{name}.json", dumps(text=text).encode()) for name, _, text in CLIPS]
    return put_tar(folder / "s.tar.gz", members, "w:gz")


@writes("folder")
def sidecars(folder):
    put_audio(folder / "anna")
    for (name, _, text), suffix in zip(CLIPS, ["txt", "lab", "TXT", "normalized.txt"], strict=True):
        put(folder / "anna" / f"{name}.{suffix}", [text])
    return folder


@writes("table")
def segments_table(folder):
    soundfile.write(folder / "talk.wav", np.concatenate(AUDIO), RATE)
    rows = [(t, "talk.wav", a, a + s, n) for (n, s, t), a in zip(CLIPS, STARTS, strict=False)]
    return put_csv(folder / "list.csv", [("Sentence", "Audio File", "Start", "End", "ID"), *rows])


@writes("jsonl")
def json_array(folder):
    put_audio(folder)
    rows = [{"wav": f"{name}.wav", "transcript": text} for name, _, text in CLIPS]
    return put(folder / "list.json", [json.dumps(rows, indent=2, ensure_ascii=False)])
