"""Other toolkits' lists and folders, as they are."""

import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from formats import AUDIO, CLIPS, NAMES, TEXTS, encoded, put, put_audio
from synthetic import RATE

from legato import Corpus, LegatoError
from legato.corpus.detect import detect
from legato.corpus.rows import Row
from legato.store.packing import open_source


def rows(source, **options):
    return [row for part in detect(Corpus(source, **options)) for row in part.rows(skim=False)]


def texts(source, **options):
    return [row.text if isinstance(row, Row) else f"<{row.reason}>" for row in rows(source, **options)]


def put_clips(paths):
    for path, samples in zip(paths, AUDIO, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, RATE)


def fairseq(folder, labels="wrd", root=None):
    put_audio(folder / "audio" / "x", ".flac")
    spelt = [" ".join(f"{text} ".replace(" ", "|")) for text in TEXTS]
    put(folder / f"train.{labels}", TEXTS if labels == "wrd" else spelt)
    put(folder / "dict.ltr.txt", ["| 9", "e 7"])
    lines = [f"x/{name}.flac\t{len(samples)}" for name, samples in zip(NAMES, AUDIO, strict=True)]
    return put(folder / "train.tsv", [folder / "audio" if root is None else root, *lines])


def fairseq_letters(folder):
    return fairseq(folder, "ltr", root="audio")


def fairseq_without_root(folder):
    return fairseq(folder, root="")


def sovits(folder, more=""):
    put_audio(folder / "sliced")
    return put(folder / "anna.list", [f"sliced/{name}.wav|anna|JP|{text}{more}" for name, _, text in CLIPS])


def sovits_prepared(folder):
    return sovits(folder, "|_ a _|0 0 0|1 1 1")


def fastspeech2(folder):
    put_audio(folder / "raw_data" / "mine" / "anna")
    lines = [f"{name}|anna|{{AH0 N}}|{text}" for name, _, text in CLIPS]
    return put(folder / "preprocessed_data" / "mine" / "train.txt", lines)


def fleurs(folder):
    put_audio(folder / "data" / "sw_ke" / "audio" / "dev")
    lines = [f"7\t{n}.wav\t{text.upper()}.\t{text}\ta | b |\t{int(s * RATE)}\tMALE" for n, s, text in CLIPS]
    return put(folder / "data" / "sw_ke" / "dev.tsv", lines)


def fleurs_packed(folder):
    path = fleurs(folder)
    with tarfile.open(path.parent / "audio" / "dev.tar.gz", "w:gz") as archive:
        archive.add(path.parent / "audio" / "dev", "dev")
    shutil.rmtree(path.parent / "audio" / "dev")
    return path


def openslr(folder):
    put_clips([folder / "asr" / "data" / name[:2] / f"{name}.flac" for name in NAMES])
    return put(folder / "asr" / "utt_spk_text.tsv", [f"{name}\tanna\t{text}" for name, _, text in CLIPS])


def openslr_index(folder):
    put_audio(folder / "yo_ng_female")
    return put(folder / "line_index_female.tsv", [f"{name}\t\t{text}" for name, _, text in CLIPS])


def openslr_dialects(folder):
    put_clips([folder / f"irm_1_{n}.wav" for n in range(4)])
    return put(folder / "line_index.csv", [f"EN{n}, irm_1_{n}, {text}" for n, text in enumerate(TEXTS)])


def mls(folder, split="dev"):
    home = folder / "mls_polish" / split
    put_clips([home / "audio" / "12" / "34" / f"12_34_{n}.flac" for n in range(4)])
    put(home.parent / "metainfo.txt", ["SPEAKER | GENDER | PARTITION", f"12 | F | {split}"])
    put(home / "segments.txt", [f"12_34_{n}\thttp://example.org/book.mp3\t1.0\t2.0" for n in range(4)])
    return put(home / "transcripts.txt", [f"12_34_{n}\t{text}" for n, text in enumerate(TEXTS)])


def festival(folder):
    put_audio(folder / "wav")
    lines = [f"( {name} {json.dumps(text, ensure_ascii=False)} )" for name, _, text in CLIPS]
    put(folder / "etc" / "all.data", lines)
    return put(folder / "etc" / "txt.done.data", lines)


def vctk(folder, tree="wav48", ending=".wav"):
    put_clips([folder / "VCTK" / tree / "anna" / f"{name}{ending}" for name in NAMES])
    put(folder / "VCTK" / "speaker-info.txt", ["ID AGE", "anna 23"])
    for name, _, text in CLIPS:
        put(folder / "VCTK" / "txt" / "anna" / f"{name}.txt", [text])
    return folder / "VCTK" / tree / "anna"


def vctk_092(folder):
    speaker = vctk(folder, "wav48_silence_trimmed", "_mic1.flac")
    for name, samples in zip(NAMES[1:], AUDIO, strict=False):
        soundfile.write(speaker / f"{name}_mic2.flac", samples, RATE)
    return speaker


def arrow(folder, splits=("train",)):
    put(folder / "saved" / "dataset_dict.json", [json.dumps({"splits": splits})])
    audio = [{"bytes": encoded(samples), "path": f"u{n}.flac"} for n, samples in enumerate(AUDIO)]
    table = pa.table({"audio": audio, "sentence": TEXTS})
    shards = {"data-00000-of-00002.arrow": table[:3], "data-00001-of-00002.arrow": table[3:]}
    for split in splits:
        state = {"_data_files": [{"filename": name} for name in shards]}
        home = put(folder / "saved" / split / "state.json", [json.dumps(state)]).parent
        for name, shard in (shards | {"cache-1a2b.arrow": table}).items():
            with pa.ipc.new_stream(str(home / name), table.schema) as writer:
                writer.write_table(shard)
    return folder / "saved" / "dataset_dict.json"


LISTS = [  # the writer, whose name begins with the format's; the speaker; the language
    (fairseq, None, None),
    (fairseq_letters, None, None),
    (fairseq_without_root, None, None),
    (sovits, "anna", "ja"),
    (sovits_prepared, "anna", "ja"),
    (fastspeech2, "anna", None),
    (fleurs, None, "sw"),
    (fleurs_packed, None, "sw"),
    (openslr, "anna", None),
    (openslr_index, None, None),
    (openslr_dialects, None, None),
    (mls, "12", "pl"),
    (festival, None, None),
]
FOLDERS = [(vctk, "anna", None), (vctk_092, "anna", None), (arrow, None, None)]


@pytest.mark.parametrize(("write", "speaker", "language"), LISTS + FOLDERS)
def test_a_layout_is_read_from_its_file_or_any_folder_above(tmp_path, write, speaker, language):
    path = write(tmp_path)
    format = write.__name__.partition("_")[0]
    above = [folder for folder in path.parents if folder.is_relative_to(tmp_path)]
    for source in path, *above, Corpus(path, format=format):
        store = open_source(source)
        assert (store.format, list(store.texts()), store.rejected()) == (format, TEXTS, [])
        assert {clip.speaker for clip in store} == {speaker}
        for samples, expected in zip(store.read(range(4)), AUDIO, strict=True):
            np.testing.assert_array_equal(samples, expected)
    assert {json.loads(row.extra or "{}").get("language") for row in rows(path)} == {language}


@pytest.mark.parametrize("write", [write for write, *_ in LISTS])
def test_a_list_may_be_saved_on_windows(tmp_path, write):
    path = write(tmp_path)
    content = path.read_text("utf-8").replace("\n", "\r\n") + "\r\n"
    for encoding in "utf-8-sig", "utf-16":
        path.write_bytes(content.encode(encoding))
        assert list(open_source(path).texts()) == TEXTS


@pytest.mark.parametrize("write", [fairseq, sovits, fastspeech2, fleurs, openslr, mls, festival])
def test_a_list_finds_its_audio_under_audio_root(tmp_path, write):
    path = write(tmp_path / "old")
    home = path.parent if write in (fleurs, openslr, mls) else tmp_path / "old"
    home = home / "raw_data" / "mine" if write is fastspeech2 else home
    (tmp_path / "lists").mkdir()
    for file in path.parent.glob(f"{path.stem}.*"):
        shutil.move(file, tmp_path / "lists")
    home.rename(tmp_path / "new")
    store = open_source(Corpus(tmp_path / "lists" / path.name, audio_root=tmp_path / "new"))
    assert list(store.texts()) == TEXTS


def test_fairseqs_labels_stay_with_their_rows_or_it_stops(tmp_path):
    path = fairseq(tmp_path)
    put(tmp_path / "train.wrd", ["a", "", "c", ""])
    assert texts(path) == ["a", "", "c", ""]
    path.write_text(path.read_text().replace("x/u1.flac\t", "x/u1.flac "))
    assert texts(path) == ["a", "<bad field>", "c", ""]
    put(tmp_path / "train.wrd", ["a", "c", "d"])
    with pytest.raises(LegatoError, match=r"lists 4 clips, and train\.wrd has 3"):
        texts(path)
    (tmp_path / "train.wrd").unlink()
    with pytest.raises(LegatoError, match=r"column 2 counts samples.*train\.wrd"):
        texts(path)


@pytest.mark.parametrize(
    ("lines", "column"),
    [
        (["u0.wav\t20000", "u1.wav\t40000"], 2),
        (["u0.wav,1.25", "u1.wav,2.5"], 2),
        (["u0|3", "u1|7"], 2),
        (["u0.wav\t0.5\t1.0", "u1.wav\t0.0\t2.0"], 3),
        (["u0.wav|yes|0", "u1.wav|no|0"], 3),
        (["u0.wav|1.25|20000", "u1.wav|2.5|40000"], 3),
    ],
)
def test_numbers_are_transcripts_only_if_the_user_says_so(tmp_path, lines, column):
    put_audio(tmp_path)
    path = put(tmp_path / "list.txt", lines)
    with pytest.raises(LegatoError, match=f"column {column} holds numbers"):
        texts(path)
    assert lines[0].endswith(texts(path, columns={"text": column})[0])


def test_three_columns_are_read_by_their_evidence_or_asked_about(tmp_path):
    put_audio(tmp_path)
    path = tmp_path / "metadata.csv"
    assert texts(put(path, ["u0|7", "u1|12"])) == ["7", "12"]
    assert texts(put(path, ["u0|19|nineteen", "u1|12|twelve"])) == ["nineteen", "twelve"]
    with pytest.raises(LegatoError, match="column 2 or column 3"):
        texts(put(path, [f"{name}|say {name}|a calm voice in a room" for name in NAMES]))


def test_splits_of_a_layout_are_picked_and_never_merged(tmp_path):
    for split in "train", "dev":
        mls(tmp_path / "mls", split)
    saved = arrow(tmp_path, ("train", "validation", "other"))
    for source in tmp_path / "mls", saved, saved.parent:
        with pytest.raises(LegatoError, match="several splits"):
            rows(source)
        assert texts(f"{source}#valid") == TEXTS
    assert {row.file.parent.name for row in rows(f"{saved.parent}#other")} == {"other"}


def test_a_saved_dataset_gives_no_counts_as_texts_and_no_split_that_it_lacks(tmp_path):
    table = pa.table({"audio": [{"bytes": encoded(AUDIO[0]), "path": "a"}], "words": [12]})
    with pa.ipc.new_file(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(LegatoError, match="column 'words' holds"):
        rows(tmp_path)
    with pytest.raises(LegatoError, match="no column of splits"):
        rows(f"{tmp_path}/a.arrow#train")


def test_a_damaged_or_incomplete_saved_dataset_is_named(tmp_path):
    saved = arrow(tmp_path)
    shard = saved.parent / "train" / "data-00001-of-00002.arrow"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(LegatoError, match=r"00001-of-00002\.arrow is damaged"):
        rows(saved)
    shard.unlink()
    with pytest.raises(LegatoError, match=r"00001-of-00002\.arrow, which is missing"):
        rows(saved)
    shutil.rmtree(shard.parent)
    with pytest.raises(LegatoError, match=r"state\.json is missing"):
        rows(saved)


def test_vctk_lists_what_lacks_a_partner(tmp_path):
    speaker = vctk_092(tmp_path)
    (speaker / "u0_mic1.flac").unlink()
    (speaker / "u1_mic1.flac").unlink()
    (tmp_path / "VCTK" / "txt" / "anna" / "u2.txt").unlink()
    assert texts(tmp_path) == [TEXTS[1], "<no transcript>", TEXTS[3], "<audio file not found>"]
    assert texts(tmp_path / "VCTK" / "txt" / "anna" / "u3.txt") == [TEXTS[3]]


def test_files_that_are_not_read_are_named_before_texts_stay_empty(tmp_path, logged):
    put_audio(tmp_path / "wavs")
    put(tmp_path / "README.md", ["Noises"])
    assert (texts(tmp_path), logged.text) == ([""] * 4, "")
    put(tmp_path / "wavs" / "u0.eaf", ["<ANNOTATION_DOCUMENT/>"])
    put(tmp_path / "prompts", ["u0 hello"])
    assert texts(tmp_path) == texts(tmp_path / "wavs") == [""] * 4
    assert "not read: prompts, wavs/u0.eaf." in logged.text
    assert "not read: u0.eaf, ../prompts." in logged.text


def test_a_new_layout_does_not_displace_the_list_or_the_texts_beside_it(tmp_path):
    put_audio(tmp_path)
    put(tmp_path / "prompts.txt", [f'( {name} "prompt" )' for name in NAMES])
    assert texts(tmp_path) == ["prompt"] * 4
    for name in NAMES:
        put(tmp_path / f"{name}.lab", ["beside"])
    assert texts(tmp_path) == ["<audio file not found>", *["beside"] * 4]
    put(tmp_path / "metadata.csv", ["u0|listed"])
    assert texts(tmp_path) == ["listed"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{a,b{1..2}}", ["a", "b1", "b2"]),
        ("{08..101}", [f"{n:02}" for n in range(8, 102)]),
        (r"x\{008..010}", [r"x\008", r"x\009", r"x\010"]),
        ("{a,b", ["{a,b"]),
    ],
)
def test_braces_expand(pattern, names):
    parts = detect(Corpus(f"pipe:{pattern}"))
    assert [str(part.reading.corpus).removeprefix("pipe:") for part in parts] == names


@pytest.mark.parametrize("pattern", ["{0..999999999999}", "{x,{0..9999}{0..9999}}", "{a,b,c,d,e}" * 8])
def test_braces_that_name_too_many_files_are_refused(pattern):
    with pytest.raises(LegatoError, match="more than 100,000 files"):
        detect(Corpus(pattern))
