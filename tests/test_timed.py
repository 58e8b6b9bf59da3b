"""STM, TextGrid and subtitles cut their recordings into clips."""

import json

import numpy as np
import pysubs2
import pytest
import soundfile
from formats import AUDIO, STARTS, TEXTS, put, put_talk
from praatio import textgrid
from synthetic import RATE
from test_layouts import rows, texts

from legato import LegatoError
from legato.store.packing import open_source

SPANS = list(zip(STARTS, STARTS[1:], TEXTS, strict=False))


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.concatenate(AUDIO), RATE)
    return tmp_path


def put_grid(path, tiers, form="long_textgrid", end=6.0):
    grid = textgrid.Textgrid()
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, end))
    grid.addTier(textgrid.PointTier("marks", [(1.0, "H*")], 0, end))
    grid.save(str(path), form, includeBlankSpaces=True)
    return path


def write(folder, kind):
    if kind == "stm":
        return put(folder / "all.stm", [f"talk 1 anna {a} {b} <o,f0,female> {text}" for a, b, text in SPANS])
    if kind.endswith("textgrid"):
        return put_grid(folder / "talk.TextGrid", {"anna": SPANS}, kind)
    cues = pysubs2.SSAFile()
    cues.events = [pysubs2.SSAEvent(int(a * 1000), int(b * 1000), text=text) for a, b, text in SPANS]
    cues.save(str(folder / f"talk.{kind}"))
    return folder / f"talk.{kind}"


def assert_the_clips(source):
    store = open_source(source)
    assert (list(store.texts()), store.rejected()) == (TEXTS, [])
    for samples, expected in zip(store.read(range(4)), AUDIO, strict=True):
        np.testing.assert_array_equal(samples, expected)


KINDS = "stm", "long_textgrid", "short_textgrid", "srt", "vtt"


@pytest.mark.parametrize("kind", KINDS)
def test_a_transcript_cuts_its_recording_however_it_was_saved(folder, kind):
    path = write(folder, kind)
    assert_the_clips(folder)
    content = path.read_text("utf-8")
    assert all(row.text[-2:] in "".join(content.split("\n")[row.line - 1 :][:2]) for row in rows(path))
    for encoding in "utf-8-sig", "utf-16":
        path.write_bytes(content.rstrip().replace("\n", "\r\n").encode(encoding))
        assert_the_clips(path)


@pytest.mark.parametrize("kind", KINDS)
def test_the_audio_may_lie_in_a_folder_of_its_own(folder, kind):
    for name in "wav", "texts":
        (folder / name).mkdir()
    (folder / "talk.wav").rename(folder / "wav" / "talk.wav")
    path = write(folder / "texts", kind)
    for source in path, path.parent, folder:
        assert_the_clips(source)
    soundfile.write(folder / "wav" / "other.wav", AUDIO[0], RATE)
    assert texts(folder) == [*TEXTS, "<no transcript>"]


def test_a_transcript_does_not_take_anothers_recording(folder):
    (folder / "elsewhere").mkdir()
    write(folder, "srt")
    write(folder / "elsewhere", "srt")
    assert texts(folder) == ["<audio file not found>", *TEXTS]


def test_several_kinds_of_transcript_need_a_choice_and_plain_texts_come_first(folder):
    write(folder, "srt")
    write(folder, "vtt")
    assert texts(folder) == TEXTS
    write(folder, "stm")
    with pytest.raises(LegatoError, match="--format stm or --format subtitles"):
        texts(folder)
    put(folder / "talk.txt", ["all of it"])
    assert (texts(folder), texts(folder, format="stm")) == (["all of it"], TEXTS)


@pytest.mark.parametrize(("first", "second"), ["AB", "12", "01"])
def test_an_stm_names_the_channel(tmp_path, first, second):
    put_talk(tmp_path)
    lines = [f"talk {second} anna {start} {end} {text}" for start, end, text in SPANS]
    path = put(tmp_path / "call.stm", [*lines, f"talk {first} bo 0 6 backwards"])
    store = open_source(path)
    assert [clip.speaker for clip in store] == ["anna"] * 4 + ["bo"]
    np.testing.assert_array_equal(store.read([1])[0], AUDIO[1])
    np.testing.assert_array_equal(store.read([4])[0], np.concatenate(AUDIO)[::-1])


def test_an_stms_marks_for_the_scorer_are_not_speech(folder):
    lines = [
        ';; LABEL "o" "all" "all"',
        "talk 1 inter_segment_gap 0 1 <o,,unknown> ignore_time_segment_in_scoring",
        "talk 1 anna 1 2 IGNORE_TIME_SEGMENT_IN_SCORING",
        "talk 1 anna 2 3 <o>",
        "talk 1 anna 3 4 <NA> { um / uh / @ } the(2) (ket-) kettle { @ / eh }",
        "talk 1 anna 4 5 <unk> is on",
        "talk 1 anna 5 4 backwards",
        "talk 1 anna",
    ]
    path = put(folder / "talk.stm", lines)
    assert texts(path) == ["um the ket- kettle", "<unk> is on", "<bad field>", "<bad field>"]
    assert [row.line for row in rows(path)] == [5, 6, 7, 8]


def test_each_tier_is_a_speaker_and_a_layer_is_not(folder):
    path = folder / "talk.TextGrid"
    put_grid(path, {"anna": SPANS[:2], "bo": [(3.5, 5, "well"), (5, 6, "sil")], "notes": [(0, 6, "windy")]})
    assert [(row.speaker, row.text) for row in rows(path)] == [
        ("anna", TEXTS[0]),
        ("anna", TEXTS[1]),
        ("bo", "well"),
    ]
    put_grid(path, {"twi": SPANS, "english": [(a, b, "x") for a, b, _ in SPANS]})
    with pytest.raises(LegatoError, match="'english' and 'twi' label the same audio"):
        texts(path)
    assert texts(path, columns={"text": "twi"}) == TEXTS


def test_an_aligners_words_are_joined_and_its_phones_dropped(folder):
    words = [(0.5, 1, "go"), (1, 1.5, "on"), (3, 4, "now")]
    path = put_grid(folder / "talk.TextGrid", {"words": words, "phones": [(0.5, 0.7, "G")]})
    assert [(row.text, row.start, row.seconds, row.speaker) for row in rows(path)] == [
        ("go on now", 0, 6, None)
    ]
    put_grid(path, {"anna - words": words, "bo - words": [(3.2, 3.4, "mm")]})
    assert [(row.speaker, row.text) for row in rows(path)] == [
        ("anna", "go on"),
        ("anna", "now"),
        ("bo", "mm"),
    ]
    put_grid(path, {"words": words, "sentence": [(0, 5, "Go on, now.")]})
    assert texts(path) == ["Go on, now."]


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_a_textgrid_that_is_cut_short_is_rejected(folder, form):
    path = write(folder, form)
    path.write_text(path.read_text("utf-8").partition('"she said')[0], "utf-8")
    assert texts(path) == ["<transcript cannot be read>"]


def test_webvtts_notes_names_and_styles_are_not_speech(folder):
    content = """WEBVTT

STYLE
::cue { color: red }

intro
00:00.000 --> 00:01.000 align:start
<v.loud Anna Lee><i>Salt</i> &amp; <00:00.500><c>pepper</c>

NOTE check the next one

second cue
00:01.000 --> 00:02.500
- In
1984

00:03 --> 00:04
lost
"""
    bad, first, second = rows(put(folder / "talk.en-GB.vtt", [content]))
    assert (first.text, first.speaker, json.loads(first.extra)) == (
        "Salt & pepper",
        "Anna Lee",
        {"language": "en"},
    )
    assert (second.text, second.start, second.seconds, second.line) == ("In 1984", 1, 1.5, 13)
    assert (bad.reason, bad.line) == ("bad field", 17)
    put(folder / "talk.de.vtt", [content])
    with pytest.raises(LegatoError, match="several subtitles"):
        rows(folder)


def test_scrolling_captions_give_each_line_once_and_a_repeated_word_stays(folder):
    def subtitles(*cues):
        return put(
            folder / "talk.vtt",
            ["WEBVTT", *(f"\n00:0{n}.000 --> 00:0{n + 1}.000\n{cue}" for n, cue in enumerate(cues))],
        )

    assert texts(subtitles(" \none", "one\n ", "one\ntwo", "two\n ", "two\nthree")) == ["one", "two", "three"]
    assert texts(subtitles("no", "no", "no")) == ["no"] * 3
