"""A row gives the channel, the segment and the text that its writer meant, or a message."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile
from formats import dumps, put
from synthetic import RATE

from legato import Corpus, LegatoError
from legato.store.conflicts import require_few_conflicts
from legato.store.mix import Mix
from legato.store.packing import open_source

LEFT, RIGHT, LONG = np.random.default_rng(0).integers(-9000, 9000, (3, 8 * RATE), np.int16)
MIXED = np.rint((LEFT.astype(float) + RIGHT) / 2)
TEXTS = ["open the gate", "feed the hens"]
SPANS = [LONG[RATE : 3 * RATE], LONG[4 * RATE : 6 * RATE]]


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.stack([LEFT, RIGHT], 1), RATE)
    soundfile.write(tmp_path / "long.wav", LONG, RATE)
    for name, samples in zip("ab", SPANS, strict=True):
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    return tmp_path


def read(folder, lines, name="m.csv", **columns):
    return open_source(Corpus(put(folder / name, lines), columns=columns))


def assert_clips(store, audio, texts=TEXTS):
    assert (list(store.texts()), store.rejected()) == (texts, [])
    for samples, expected in zip(store.read(range(len(store))), audio, strict=True):
        np.testing.assert_array_equal(samples, expected)


def call(first, second, column="channel"):
    return [f"audio,{column},text", f"call.wav,{first},{TEXTS[0]}", f"call.wav,{second},{TEXTS[1]}"]


@pytest.mark.parametrize("spelling", ["A B", "0 1", "1 2", "left Right", "L R", "ch1 ch2", "0.0 1.0"])
def test_each_row_gets_its_own_channel(folder, spelling):
    first, second = spelling.split()
    store = read(folder, call(first, second))
    assert_clips(store, [LEFT, RIGHT])
    assert store[1].extra == {"channel": second}
    assert_clips(read(folder, call(second, first, "side"), channel="side"), [RIGHT, LEFT])


@pytest.mark.parametrize("number", [1, 2])
def test_one_number_does_not_tell_how_channels_are_counted(folder, number):
    lines = call(number, number)[:2]
    with pytest.raises(
        LegatoError, match=rf"line 2: the column 'channel' holds only {number}.*channel_from_0"
    ):
        read(folder, lines)
    assert_clips(read(folder, lines, channel_from_1="channel"), [[LEFT, RIGHT][number - 1]], TEXTS[:1])
    assert_clips(read(folder, lines, channel="none"), [MIXED], TEXTS[:1])


def test_a_channel_that_is_a_label_selects_nothing(folder, logged):
    assert_clips(read(folder, call("Farm News", "")[:2]), [MIXED], TEXTS[:1])
    assert "names no channel" in logged.text
    assert_clips(read(folder, ["audio,channel,text", "a.wav,1,x", "b.wav,B,y"]), SPANS, ["x", "y"])
    assert "has only one" in logged.text
    with pytest.raises(LegatoError, match="line 3: the column 'channel' holds 'caller'"):
        read(folder, call("agent", "caller"))


def test_a_channel_that_the_audio_lacks_costs_its_row(folder):
    store = read(folder, [*call("A", "B"), "call.wav,C,x", "call.wav,?,y"])
    assert [row["reason"] for row in store.rejected()] == ["audio lacks the channel", "bad field"]


def test_channels_in_nemo_parquet_and_kaldi(folder):
    lines = [dumps(audio_filepath="call.wav", text=TEXTS[0], channel_selector=1)]
    lines += [dumps(audio_filepath="call.wav", text=TEXTS[1], channel_selector=[0, 1])]
    assert_clips(read(folder, lines, "m.json"), [RIGHT, MIXED])
    audio = [{"bytes": (folder / "call.wav").read_bytes()}] * 2
    pyarrow.parquet.write_table(pa.table({"audio": audio, "text": TEXTS, "channel": [0, 1]}), folder / "p")
    assert_clips(open_source(folder / "p"), [LEFT, RIGHT])
    put(folder / "wav.scp", ["call call.wav"])
    put(folder / "utt2lang", ["u tr"])
    for first, second, expected in (
        ("1", "2", [LEFT, RIGHT]),
        ("1", "0", [RIGHT, LEFT]),
        ("1", "1", [RIGHT] * 2),
    ):
        put(folder / "segments", [f"u call 0 8 {first}", f"v call 0 8 {second}"])
        store = read(folder, [f"u {TEXTS[0]}", f"v {TEXTS[1]}"], "text")
        assert_clips(store, expected)
    assert [clip.extra for clip in store] == [{"language": "tr"}, {}]


def test_kaldis_two_sides_of_a_call(folder):
    put(folder / "wav.scp", ["u call.wav", "v call.wav"])
    put(folder / "reco2file_and_channel", ["u call A", "v call B"])
    assert_clips(read(folder, [f"u {TEXTS[0]}", f"v {TEXTS[1]}"], "text"), [LEFT, RIGHT])


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("start,end", "1,3", "4,6"),
        ("onset,offset", "1,3", "4,6"),
        ("start,end", "00:00:01.000,0:03", '"00:00:04,000",0 days 00:00:06'),
        ("start,end", "1s,3.0 s", "4000ms,6000 ms"),
        ("Start (ms),End (ms)", "1000,3000", "4000,6000"),
        ("start,end", "1000,3000", "4000,6000"),
        ("offset,duration", "1000,2000", "4000,2000"),
        ("start,stop", "1000,3000", "4000,6000"),
        ("start,end", "16000,48000", "64000,96000"),
        ("duration,start,stop", "2.0,16000,48000", "2.0,64000,96000"),
        ("start_sample,num_samples", "16000,32000", "64000,32000"),
        ("start_sample,duration", "16000,2", "64000,2"),
    ],
)
def test_times_are_read_in_their_unit(folder, header, first, second):
    store = read(
        folder, [f"wav,{header},text", f"long.wav,{first},{TEXTS[0]}", f"long.wav,{second},{TEXTS[1]}"]
    )
    assert_clips(store, SPANS)
    assert [clip.id for clip in store] == ["long@1.000", "long@4.000"]


def test_samples_count_at_the_files_own_rate(folder):
    soundfile.write(folder / "slow.wav", LONG, 8000)
    assert read(folder, ["ID,wav,start,stop,wrd", "u,slow.wav,8000,32000,open the gate"])[0].seconds == 3


def test_a_unit_in_doubt_names_the_columns(folder):
    lines = ["audio,Begin,End,text", "long.wav,0,8000,open the gate"]
    with pytest.raises(
        LegatoError, match=r"'Begin' and 'End' cannot be seconds.*start_ms=Begin --column end_ms=End"
    ):
        read(folder, lines)
    assert read(folder, lines, start_ms="Begin", end_ms="End")[0].seconds == 8
    assert read(folder, lines, start_samples="Begin", end_samples="End")[0].seconds == 0.5
    assert (
        "counts frames"
        in read(folder, [*lines[:1], "a.wav,0,1,x", "a.wav,0,0:0:01:12,y"]).rejected()[0]["detail"]
    )


def test_times_of_files_that_are_cut_already_select_nothing(folder, logged):
    lines = ["audio,begin_time,end_time,text", f"a.wav,1,3,{TEXTS[0]}", f"b.wav,64,66,{TEXTS[1]}"]
    store = read(folder, lines)
    assert_clips(store, SPANS)
    assert ([clip.id for clip in store], "read whole" in logged.text) == (["a", "b"], True)


def sentences(first=1):
    return [{"start": first + 3 * n, "end": first + 3 * n + 2, "text": text} for n, text in enumerate(TEXTS)]


def region(name, start, kind, **value):
    box = "transcription" if kind == "textarea" else "speaker"
    return {
        "id": name,
        "from_name": box,
        "type": kind,
        "value": {"start": start, "end": start + 2, "channel": 0, **value},
    }


def transcribed(text, **more):
    return {"result": [{"type": "textarea", "from_name": "answer", "value": {"text": [text]}}], **more}


REGIONS = [region("p", 1, "labels", labels=["one"]), region("p", 1, "textarea", text=TEXTS[:1])]
REGIONS += [region("q", 3, "labels", labels=["noise"]), region("r", 4, "textarea", text=TEXTS[1:])]
DOCUMENTS = {
    "times in the audio": [
        {
            "audio": {"path": "long.wav", "start_time": one["start"], "end_time": one["end"]},
            "sentence": one["text"],
        }
        for one in sentences()
    ],
    "sentences": [{"audio": {"path": "long.wav"}, "sentences": sentences(), "duration": 8}],
    "sentences of a segment": [
        {"audio": {"path": "long.wav", "start_time": 1, "end_time": 7}, "sentences": sentences(0)}
    ],
    "chunks": [
        {
            "file": "long.wav",
            "chunks": [{"timestamp": [1, 3], "text": TEXTS[0]}, {"timestamp": [4, 6], "text": TEXTS[1]}],
        }
    ],
    "wrapped": {"version": "1", "audios": [{"path": "long.wav", "segments": sentences()}]},
    "in data": [
        {"id": name, "data": {"audio": f"{name}.wav", "text": text}}
        for name, text in zip("ab", TEXTS, strict=True)
    ],
    "speechbrain": {
        "a": {"wav": "{data_root}/a.wav", "length": 2, "words": TEXTS[0]},
        "clip": {"wav": {"file": "$data_root/long.wav", "start": 64000, "stop": 96000}, "words": TEXTS[1]},
    },
    "label studio": [
        {
            "id": 1,
            "data": {"audio": "/data/upload/3/0badf00d-a.wav"},
            "annotations": [transcribed(TEXTS[0], ground_truth=True), transcribed("x")],
        },
        {
            "id": 2,
            "data": {"url": "/data/local-files/?d=b.wav", "text": "draft"},
            "annotations": [transcribed("x"), transcribed(TEXTS[1]), transcribed("y", was_cancelled=True)],
        },
    ],
    "label studio's regions": [
        {"id": 1, "annotations": [{"result": REGIONS}], "data": {"audio": "long.wav"}}
    ],
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_nested_json_gives_its_clips(folder, name, indent):
    assert_clips(read(folder, [json.dumps(DOCUMENTS[name], indent=indent)], "m.json"), SPANS)


def test_nested_clips_keep_their_ids_lines_and_labels(folder):
    store = read(folder, [json.dumps(DOCUMENTS["speechbrain"], indent=1)], "m.json")
    assert [(clip.id, clip.line) for clip in store] == [("a", 2), ("clip", 7)]
    tasks = [*DOCUMENTS["label studio's regions"], {"id": 2, "data": {"audio": "a.wav"}, "annotations": []}]
    store = read(folder, [json.dumps(tasks)], "m.json")
    assert ([clip.speaker for clip in store], store.rejected()[0]["reason"]) == (
        ["one", None],
        "no transcript",
    )


def test_an_object_of_clips_may_be_one_long_line(folder, monkeypatch):
    monkeypatch.setattr("legato.corpus.limits.LINE", 70_000)
    clips = {f"u{n}": {"wav": "a.wav", "words": "a" * 1000} for n in range(80)}
    assert len(read(folder, [json.dumps(clips)], "m.json")) == 80


def test_a_recording_with_a_text_of_its_own_is_one_clip(folder):
    line = dumps(audio={"path": "long.wav"}, sentence="all of it", sentences=sentences())
    assert_clips(read(folder, [line], "m.jsonl"), [LONG], ["all of it"])


def test_yaml_aliases_cannot_unfold_without_end(folder):
    levels = [f"  k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 30)]
    with pytest.raises(LegatoError, match="aliases"):
        read(folder, ["- audio: a.wav", "  text: &k0 x", *levels], "m.yaml")


@pytest.mark.parametrize(
    ("lines", "language"),
    [
        ([dumps(key="k", wav="a.wav", txt=TEXTS[0])], None),
        ([dumps(key="k", source="a.wav", source_len=200, target=TEXTS[0], text_language="<|en|>")], "en"),
        ([dumps(id="k", audio="a.wav", text=f"language English<asr_text>{TEXTS[0]}")], "English"),
        ([dumps(id="k", audio="a.wav", text=f"language None<asr_text>{TEXTS[0]}")], None),
        (["ID,duration,wav,spk_id,wrd,Language", f"k,2,$data_root/a.wav,s,{TEXTS[0]},en"], "en"),
        (["id\taudio\tn_frames\ttgt_text", f"k\ta.wav\t200\t{TEXTS[0]}"], None),
        (["id\taudio\tn_frames\ttgt_text", f"k\tlong.wav:16000:32000\t200\t{TEXTS[0]}"], None),
    ],
)
def test_other_toolkits_columns_are_known(folder, lines, language):
    store = read(folder, lines)
    assert_clips(store, SPANS[:1], TEXTS[:1])
    assert (store[0].id, store[0].extra.get("language")) == ("k", language)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["audio,words", "a.wav,3", "b.wav,12"], "'words' holds values such as '3'"),
        ([dumps(source="a.wav", target=3)], "'target' holds values"),
        ([dumps(audio_filepath="a.wav", words=3)], "'words' holds values"),
        ([dumps(wav="a.wav", txt="a.txt")], "'txt' holds values"),
        (["audio\tsrc_text\ttgt_text", "a.wav\tyes\tja"], "--column text=NAME"),
        (["u long.wav 1.0 3.0 open the gate"], "two numbers after each path"),
    ],
)
def test_what_may_be_no_transcript_is_not_taken_for_one(folder, lines, message):
    with pytest.raises(LegatoError, match=message):
        read(folder, lines)


def test_a_supervision_in_several_lhotse_windows_is_one_clip(folder):
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "long.wav"}]}

    def window(start):
        inside = [
            {"id": one["text"], "start": one["start"] - start, "duration": 2, "text": one["text"]}
            for one in sentences()
        ]
        return dumps(id=f"w{start}", start=start, duration=3, supervisions=inside, recording=recording)

    assert_clips(read(folder, [window(2), window(2.5)], "cuts.jsonl"), SPANS)
    assert len(read(folder, [window(2), window(2)], "cuts.jsonl")) == 4


def test_unread_times_are_named(folder):
    lines = ["audio,from,to,text", f"long.wav,1,3,{TEXTS[0]}", f"long.wav,4,6,{TEXTS[1]}"]
    with pytest.raises(LegatoError, match=r"lines 2 and 3 give the same audio.*'from', 'to'"):
        read(folder, lines)
    assert_clips(read(folder, lines, start="from", end="to"), SPANS)
    assert_clips(read(folder, lines, start="none"), [LONG, LONG])


def test_the_same_samples_with_other_words_stop_a_run(folder, logged):
    store = read(folder, call("agent", "caller", "side"))
    with pytest.raises(
        LegatoError, match=r"line 2 \('open the gate'\) and line 3.*channels.*differ in 'side'"
    ):
        require_few_conflicts(Mix(store), 0.05)
    assert "different transcript" in logged.text
    require_few_conflicts(Mix(store), 1)
    require_few_conflicts(Mix(read(folder, ["audio,text", "a.wav,Go on.", "a.wav,go on"])), 0)
