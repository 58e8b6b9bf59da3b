import numpy as np
import pytest
import soundfile
from synthetic import RATE, tone, write_manifest

import legato
from legato.corpus.audio import AudioError, stream


def decoded(path, rate=RATE):
    return np.concatenate(list(stream(path, rate)))


def test_a_manifest_gives_its_clips_in_order_with_the_same_samples(manifest, store):
    assert [clip.id for clip in store] == [f"clip{number}" for number in range(40)]
    assert (store.format, store[4].speaker, store[4].line) == ("nemo", "1", 5)
    for clip in store:
        np.testing.assert_array_equal(clip.audio(), soundfile.read(manifest.parent / f"{clip.id}.wav")[0])


def test_offsets_cut_segments_and_a_duration_alone_cuts_nothing(tmp_path):
    ramp = np.arange(3 * RATE).astype(np.int16)
    soundfile.write(tmp_path / "long.wav", ramp, RATE)
    spans = [{"offset": 2, "duration": 0.5}, {"offset": 0, "duration": 1}, {"offset": 2.5}, {"duration": 1}]
    rows = [{"audio_filepath": "long.wav", "text": "x", **span} for span in spans]
    store = legato.pack(write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "store")
    for clip, expected in zip(store, [ramp[32000:40000], ramp[:16000], ramp[40000:], ramp], strict=True):
        np.testing.assert_array_equal(clip.audio() * 32768, expected)


def test_stereo_at_another_rate_becomes_mono_at_the_same_pitch(tmp_path):
    left = tone(1000, 20, 44_100)  # longer than one block of the decoder
    soundfile.write(tmp_path / "a.wav", np.stack([left, 0 * left], 1), 44_100, "FLOAT")
    np.testing.assert_allclose(decoded(tmp_path / "a.wav")[500:-500], tone(1000, 20)[500:-500] / 2, atol=1e-3)


def test_every_bad_line_is_rejected_with_its_place_and_reason(tmp_path, logged):
    soundfile.write(tmp_path / "good.wav", tone(500, 1), RATE)
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), RATE)
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), RATE, "FLOAT")
    (tmp_path / "text.wav").write_text("not audio")
    good = {"audio_filepath": "good.wav", "text": "x"}
    lines = [
        (good | {"audio_filepath": "gone.wav"}, "audio file not found"),
        (good | {"audio_filepath": "text.wav"}, "audio cannot be decoded"),
        (good | {"audio_filepath": "nan.wav"}, "audio has NaN or infinite samples"),
        (good | {"audio_filepath": "empty.wav"}, "audio is empty"),
        (good | {"offset": 0.5, "duration": 5}, "segment runs past the end of the recording"),
        (good | {"offset": -1}, "bad field"),
        (good | {"text": ["x"]}, "bad field"),
        ('{"audio_filepath": ', "line is not JSON"),
    ]
    path = write_manifest(tmp_path / "m.jsonl", [good, *(line for line, _ in lines)])
    store = legato.pack(path, tmp_path / "store")
    assert len(store) == 1
    expected = [(str(path), number, reason) for number, (_, reason) in enumerate(lines, 2)]
    assert [(row["file"], row["line"], row["reason"]) for row in store.rejected()] == expected
    assert "Rejected 8 of 9 clips" in logged.text


def test_a_librispeech_folder_is_found_at_any_depth(tmp_path):
    chapter = tmp_path / "corpus" / "train" / "19" / "198"
    chapter.mkdir(parents=True)
    for number in 0, 1:
        soundfile.write(chapter / f"19-198-000{number}.flac", tone(500, 1 + number), RATE)
    (chapter / "19-198.trans.txt").write_text("19-198-0000 HELLO THERE\n19-198-0001 IT'S ME\n")
    store = legato.pack(tmp_path / "corpus", tmp_path / "store")
    assert [(clip.id, clip.text, clip.speaker, clip.seconds) for clip in store] == [
        ("19-198-0000", "HELLO THERE", "19", 1.0),
        ("19-198-0001", "IT'S ME", "19", 2.0),
    ]


def test_a_playlist_posing_as_audio_opens_nothing(tmp_path):
    soundfile.write(tmp_path / "other.wav", tone(500, 1), RATE)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(AudioError):
        decoded(tmp_path / "list.wav")


def test_real_encodings_all_decode_to_the_same_speech(corpora):
    lengths = {path.name: len(decoded(path)) / RATE for path in (corpora / "audio_formats").glob("*_*")}
    assert len(lengths) == 13
    assert lengths == pytest.approx(dict.fromkeys(lengths, 1.965), abs=0.15)


def test_real_corpora_have_their_published_sizes(corpora, tmp_path):
    for source, clips in ("an4/test.jsonl", 130), ("librispeech/valid", 41):
        store = legato.pack(corpora / source, tmp_path / str(clips))
        assert (len(store), store.rejected()) == (clips, [])
