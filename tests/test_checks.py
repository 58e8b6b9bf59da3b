"""The check before step 1."""

import json

import numpy as np
import pytest
import soundfile
from formats import WRITERS, put
from synthetic import RATE, SMALL, read_lines, tone, write_manifest

import legato
from legato import LegatoError
from legato.text.files import read_tokenizer

RECIPE = "conformer-ctc-tiny"
FAULTS = [
    ("audio is silent", "set aside", np.full(RATE, 0.1), "do", {}),
    ("empty transcript", "set aside", tone(310, 1), " ", {}),
    ("symbols outside the vocabulary", "set aside", tone(320, 1), "dö rö!", {}),
    ("too short for its transcript", "set aside", tone(330, 0.25), "oooo", {}),
    ("longer than the model's limit", "set aside", tone(340, 31), "do re mi fa " * 2, {}),
    ("more tokens than the model's limit", "set aside", tone(350, 9), "do re mi fa " * 6, {}),
    ("absurd characters per second", "set aside", tone(360, 25), "do", {}),
    ("heavy clipping", "kept", (5 * tone(370, 1)).clip(-1, 1), "do", {}),
    ("stated duration is far from the real one", "kept", tone(380, 1), "do", {"duration": 4}),
    ("duplicate", "kept", tone(380, 1), "re", {}),
]


@pytest.fixture(scope="module")
def faulty(manifest, tmp_path_factory):
    """The tone corpus with one clip for each fault at its end, and the keys under which they are faults."""
    folder = tmp_path_factory.mktemp("faulty")
    rows = [
        row | {"audio_filepath": str(manifest.parent / row["audio_filepath"])} for row in read_lines(manifest)
    ]
    for number, (_, _, samples, text, more) in enumerate(FAULTS):
        soundfile.write(folder / f"bad{number}.wav", samples, RATE)
        rows.append({"audio_filepath": f"bad{number}.wav", "text": text, **more})
    alphabet = put(folder / "letters.txt", " adefimor")
    keys = {"model.text.file": str(alphabet), "model.limits.seconds": 30, "model.limits.tokens": 60}
    return write_manifest(folder / "m.jsonl", rows), keys


def test_inspect_finds_each_fault_and_no_other(faulty, cli):
    path, keys = faulty
    command = "inspect", path, "--recipe", RECIPE, *(f"{key}={value}" for key, value in keys.items())
    result = json.loads(cli(*command, "--json").out)
    found = sorted((problem["line"], problem["reason"], problem["action"]) for problem in result["problems"])
    assert found == [(line, *fault[:2]) for line, fault in enumerate(FAULTS, 41)]
    assert result["unknown_symbols"][0] == {"symbol": "ö", "count": 2, "example": "dö rö!", "id": "bad2"}
    assert [sum(bins["counts"]) for bins in result["histograms"].values()] == [50, 50]
    shown = cli(*command).out
    assert all(
        words in shown for words in ("█", "clip0", "lacks 'ö' (2)", "14.0% of the clips", "would stop")
    )


def test_train_stops_when_too_much_would_go_and_lists_the_rest(faulty, tmp_path):
    path, keys = faulty
    with pytest.raises(
        LegatoError, match=r"7 clips \(14.0%\) cannot be used.*lacks 'ö'.*check.most_lost=0.15"
    ):
        legato.train(RECIPE, path, out=tmp_path / "run", settings=SMALL | keys)
    assert not (tmp_path / "run").exists()
    legato.train(RECIPE, path, out=tmp_path / "run", settings=SMALL | keys | {"check.most_lost": 0.15})
    assert [len(read_lines(tmp_path / "run" / name)) for name in ("set_aside.jsonl", "suspect.jsonl")] == [
        7,
        3,
    ]


def test_clips_that_packing_rejected_count_towards_the_limit(manifest, tmp_path):
    rows = [{"audio_filepath": str(manifest.parent / f"clip{n}.wav"), "text": "do"} for n in range(30, 50)]
    with pytest.raises(LegatoError, match=r"50.0%.*audio file not found \(10\)"):
        legato.train(RECIPE, write_manifest(tmp_path / "m.jsonl", rows), out=tmp_path / "run", settings=SMALL)


def test_a_clip_in_both_sets_is_known_by_its_sound(store, tmp_path, logged):
    soundfile.write(tmp_path / "renamed.flac", store.read([3])[0], RATE)
    valid = write_manifest(tmp_path / "valid.jsonl", [{"audio_filepath": "renamed.flac", "text": "do"}])
    for strict, name in (False, "suspect.jsonl"), (True, "set_aside.jsonl"):
        legato.train(RECIPE, store, valid, out=tmp_path / name, settings=SMALL | {"check.strict": strict})
        assert [row["id"] for row in read_lines(tmp_path / name / name)] == ["clip3"]
    assert "in both training and validation (1)" in logged.text


def test_the_alphabet_beside_a_corpus_is_checked_and_trained_with(tmp_path, cli):
    path = WRITERS["coqui_stt"][1](tmp_path)
    put(tmp_path / "alphabet.txt", ["# a comment", *" abcdefghijklmnopqrstuvwxyz',;\"07", "\\#"])
    assert json.loads(cli("inspect", path, "--json").out)["unknown_symbols"][0]["symbol"] == "é"
    legato.train(
        "conformer-transducer-tiny", path, out=tmp_path / "run", settings=SMALL | {"check.most_lost": 1}
    )
    tokenizer = legato.load(tmp_path / "run").task.tokenizer
    assert (tokenizer.size, tokenizer.encode("A b#")) == (35, [2, 1, 3, 34])


def test_a_characters_file_keeps_the_first_symbol_of_each_line(tmp_path):
    tokenizer = read_tokenizer(put(tmp_path / "en.characters", ["# note", " ", "A", "bx"]), True)
    assert (tokenizer.encode("a b"), tokenizer.unknown("ax")) == ([2, 1, 3], ["x"])


def test_wav2letter_tokens_spell_by_the_lexicon_and_else_by_letters(tmp_path):
    tokens = put(tmp_path / "tokens.txt", ["_ket", "tle", "_", "o 0", "n", "_k"])
    lexicon = put(tmp_path / "lexicon.txt", ["kettle\t_ket tle", "kettle\t_k e t t le"])
    pieces = read_tokenizer(tokens, True, lexicon)
    assert pieces.encode("Kettle 0n") == [1, 2, 3, 4, 5]
    assert (pieces.decode([1, 2, 3, 4, 5]), pieces.unknown("no z")) == ("kettle on", ["z"])
    letters = read_tokenizer(put(tmp_path / "letters.txt", "|on"), True)
    assert (letters.encode("on no"), letters.decode([2, 3, 1, 3, 2, 1])) == ([2, 3, 1, 3, 2, 1], "on no")
