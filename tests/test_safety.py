"""A corpus from a stranger runs nothing, writes nothing, and ends in rows or in one clear message."""

import gzip
import json
import shlex
from contextlib import suppress

import numpy as np
import pytest
import soundfile
from formats import AUDIO, TEXTS, WRITERS, encoded, put, put_audio, put_talk, put_tar, recording, supervisions
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import RATE, tone

from legato import Corpus, LegatoError
from legato.corpus import limits
from legato.corpus.detect import detect
from legato.corpus.rows import Rejected, Row
from legato.store.packing import open_source


def kaldi(folder, command):
    put(folder / "wav.scp", [f"a {command} |"])
    return put(folder / "text", ["a hello"]).parent


def test_commands_run_only_when_allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put_audio(tmp_path)
    put_talk(tmp_path)
    tar = shlex.quote(str(WRITERS["webdataset"][1](tmp_path)))
    source = {"type": "command", "channels": [0, 1], "source": "touch ran; cat talk.wav"}
    cut = {"supervisions": supervisions(), "recording": recording() | {"sources": [source]}}
    lhotse = put(tmp_path / "cuts.jsonl", [json.dumps(cut)])
    for path in kaldi(tmp_path, "touch ran; cat u0.wav"), lhotse, f"pipe:touch ran; cat {tar}":
        with pytest.raises(LegatoError, match="--allow-commands"):
            open_source(path)
        assert not (tmp_path / "ran").exists()
        np.testing.assert_array_equal(open_source(Corpus(path, allow_commands=True)).read([0])[0], AUDIO[0])
        (tmp_path / "ran").unlink()


def test_a_command_that_fails_is_reported_in_its_own_words(tmp_path):
    with pytest.raises(LegatoError, match=r"command failed.*status 3 no disk"):
        open_source(Corpus(kaldi(tmp_path, "echo no disk >&2; exit 3"), allow_commands=True))


@pytest.mark.parametrize(
    ("command", "channels", "rate"),
    [
        ("flac -c -d -s u0.wav", (), None),
        ("/opt/bin/flac --decode --stdout 'u0.wav'", (), None),
        ("sph2pipe -f wav -p -c 2 u0.wav", (1,), None),
        ("sox u0.wav -t wav -r 8000 -b 16 -c 1 -", (), 8000),
        ("sox -t wav u0.wav -t wav - remix 1", (0,), None),
    ],
)
def test_commands_that_only_decode_are_understood(tmp_path, command, channels, rate):
    (row,) = detect(Corpus(kaldi(tmp_path, command)))[0].rows(skim=False)
    audio = row.audio
    assert (audio.path, audio.command, audio.channels, audio.through_rate) == (
        tmp_path / "u0.wav",
        None,
        channels,
        rate,
    )


@pytest.mark.parametrize(
    "command",
    [
        "sox u0.wav -t wav - speed 0.9",
        "sox -r 8000 u0.wav -t wav -",
        "sox -v 2 u0.wav -t wav -",
        "sox u0.wav u1.wav -t wav -",
        "flac -c -d --skip=100 u0.wav",
        "sph2pipe -t 1:2 u0.wav",
        "flac -c -d $(pwd)/u0.wav",
        "flac -c -d u0.wav | sox - -t wav - reverse",
    ],
)
def test_a_command_that_does_more_is_not_mistaken_for_one(tmp_path, command):
    with pytest.raises(LegatoError, match="--allow-commands"):
        open_source(kaldi(tmp_path, command))


def test_an_archive_is_read_where_it_lies(tmp_path):
    (tmp_path / "in").mkdir()
    path = put_tar(tmp_path / "in" / "a.tar", [("../out.flac", encoded(AUDIO[0])), ("../out.txt", b"hi")])
    assert open_source(path)[0].text == "hi"
    assert set(tmp_path.rglob("*")) == {path, path.parent}


@pytest.mark.parametrize("name", ["webdataset", "webdataset_unsorted", "parquet", "lhotse_pair"])
def test_a_container_that_was_cut_short_is_refused(tmp_path, name):
    path = WRITERS[name][1](tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 1024 * 512 or 60])
    with pytest.raises(LegatoError, match="damaged or cut short"):
        open_source(path)


def test_input_beyond_the_limits_is_refused(tmp_path, monkeypatch):
    put_audio(tmp_path)
    good = '{"audio_filepath": "u0.wav", "text": "a"}'
    with pytest.raises(LegatoError, match="line 2: the line is longer"):
        open_source(put(tmp_path / "long.jsonl", [good, "x" * (limits.LINE + 1)]))
    with pytest.raises(LegatoError, match="nested deeper"):
        open_source(put(tmp_path / "deep.json", ["[" * 10**5 + good]))
    assert (
        "nested deeper"
        in open_source(put(tmp_path / "d.jsonl", [good, '{"a":' * 10**5])).rejected()[0]["detail"]
    )
    monkeypatch.setattr(limits, "EXPANSION_FLOOR", 2**20)
    (tmp_path / "big.jsonl.gz").write_bytes(gzip.compress(good.encode() + b"\n" * 2**22))
    with pytest.raises(LegatoError, match="decompresses to more"):
        open_source(tmp_path / "big.jsonl.gz")
    monkeypatch.setattr(limits, "CLIP_SECONDS", 2)
    assert [row["reason"] for row in open_source(WRITERS["nemo"][1](tmp_path)).rejected()] == [
        "clip is too long"
    ]


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "nist", "aiff"])
def test_audio_that_was_cut_short_is_rejected_but_its_early_segments_stay(tmp_path, suffix):
    noise = np.random.default_rng(0).normal(0, 0.05, 60 * RATE)
    soundfile.write(tmp_path / f"whole.{suffix}", tone(500, 60) + noise, RATE)
    content = (tmp_path / f"whole.{suffix}").read_bytes()
    (tmp_path / "cut.wav").write_bytes(content[: len(content) * 3 // 4])
    lines = ["path,start,end,text", f"whole.{suffix},,,a", "cut.wav,,,b", "cut.wav,1,2,c", "cut.wav,55,56,d"]
    store = open_source(put(tmp_path / "m.csv", lines))
    assert list(store.texts()) == ["a", "c"]
    assert [row["reason"] for row in store.rejected()] == ["audio is truncated"] * 2


def test_control_characters_do_not_reach_the_terminal(tmp_path, cli):
    put_audio(tmp_path)
    result = cli("inspect", put(tmp_path / "m.csv", ["path,text", "u0.wav,\x1b[2J[red]a", "\x1b[2J.wav,b"]))
    assert "\x1b" not in result.out + result.err
    assert r"\x1b[2J[red]a" in result.out


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    paths = {name: write(tmp_path_factory.mktemp(name)) for name, (_, write) in WRITERS.items()}
    contents = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    return lambda name: (paths[name], contents[name])


SPLINTERS = [
    b'"',
    b"\t",
    b"|",
    b",",
    b"\n",
    b"\0",
    b"\xff",
    b"{",
    b"[",
    b"]",
    b"null",
    b"-1",
    b"1e999",
    b" ",
    b"",
]


@settings(max_examples=600)
@given(
    st.sampled_from([name for name in WRITERS if name != "sidecars"]),
    st.lists(
        st.tuples(st.integers(0, 2000), st.sampled_from(SPLINTERS), st.integers(0, 30)),
        min_size=1,
        max_size=3,
    ),
)
def test_a_damaged_file_gives_rows_or_a_message(sample, name, edits):
    path, content = sample(name)
    for place, splinter, lost in edits:
        start = place % (len(content) + 1)
        content = content[:start] + splinter + content[start + lost :]
    path.write_bytes(content)
    with suppress(LegatoError):
        rows = [row for part in detect(Corpus(path)) for row in part.rows(skim=False)]
        assert all(isinstance(row, Row | Rejected) for row in rows)
        assert len(rows) <= 4 * len(TEXTS) + content.count(b"\n")
