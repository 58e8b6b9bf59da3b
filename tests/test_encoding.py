"""Bytes become the text that their writer saw."""

# ruff: noqa: RUF001

import bz2
import json

import pytest
from formats import AUDIO, encoded, put_audio, put_tar

from legato import Corpus, LegatoError
from legato.encoding import decode, read_text
from legato.store.packing import open_source

SENTENCES = {
    "cp1254": [
        "ışık yandı ve çocuklar uyandı",
        "bugün hava çok güzel değil mi",
        "şu ağacın altında oturalım",
    ],
    "cp1250": ["večer půjdeme do města", "příliš žluťoučký kůň běžel", "děkuji, že jste přišli"],
    "cp1251": ["открой ворота", "накорми кур и подмети двор", "сегодня хорошая погода"],
    "cp1252": ["le café est très chaud", "où est la fenêtre", "ça coûte déjà cher"],
    "cp1253": ["άνοιξε την πόρτα", "σήμερα ο καιρός είναι καλός", "ευχαριστώ πολύ"],
    "gbk": ["今天天气很好", "请把门打开", "我们一起去吃饭吧"],
    "cp932": ["今日はいい天気ですね", "門を開けてください", "表を見てください"],
}


def as_table(texts):
    return "path,text\n" + "".join(f'u{n}.wav,"{text}"\n' for n, text in enumerate(texts))


def as_lines(texts):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records(texts))


def as_document(texts):
    return json.dumps(records(texts), ensure_ascii=False, indent=1)


def records(texts):
    return [{"audio": f"u{n}.wav", "text": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("write", [as_table, as_lines, as_document])
@pytest.mark.parametrize("codec", SENTENCES)
def test_a_code_page_is_recognised_and_a_line_is_quoted(tmp_path, logged, codec, write):
    put_audio(tmp_path)
    (tmp_path / "m.txt").write_bytes(write(SENTENCES[codec]).encode(codec))
    assert list(open_source(tmp_path / "m.txt").texts()) == SENTENCES[codec]
    assert logged.text.count("is not Unicode") == 1
    assert SENTENCES[codec][0] in logged.text


@pytest.mark.parametrize("write", [as_table, as_lines, as_document])
def test_the_users_encoding_is_obeyed_without_a_warning(tmp_path, logged, write):
    put_audio(tmp_path)
    (tmp_path / "m.txt").write_bytes(write(["café"]).encode("mac-roman"))
    assert list(open_source(Corpus(tmp_path / "m.txt", encoding="mac-roman")).texts()) == ["café"]
    assert "Unicode" not in logged.text


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        ("cp1252", "très bien"),
        ("cp1252", "niño"),
        ("cp1252", "après"),
        ("cp1250", "večer"),
        ("cp1254", "ışık"),
    ],
)
def test_a_single_word_is_read_rightly(codec, text):
    assert decode(f"u0.wav,{text}".encode(codec), "m.csv") == f"u0.wav,{text}"


def test_an_archives_texts_are_decoded_alike(tmp_path):
    text = " ".join(SENTENCES["cp1251"])
    path = put_tar(tmp_path / "a.tar", [("a.flac", encoded(AUDIO[0])), ("a.txt", text.encode("cp1251"))])
    assert open_source(path)[0].text == text


def test_the_first_accent_may_come_late(tmp_path, monkeypatch):
    monkeypatch.setattr("legato.corpus.lines.SAMPLE", 256)
    put_audio(tmp_path)
    lines = ["path,text", *["u0.wav,plain"] * 100, "u1.wav," + " ".join(SENTENCES["cp1251"]).replace(",", "")]
    (tmp_path / "m.csv").write_bytes("\n".join(lines).encode("cp1251"))
    assert open_source(tmp_path / "m.csv")[-1].text.startswith("открой")


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_guess(codec, logged):
    text = "a.wav,ışık yandı\r\nb.wav,今天 \ufffd\n"
    assert decode(text.encode(codec), "m.csv") == text
    assert codec == "utf-8" or decode(text.encode(codec), "m.csv", "cp1251") == text
    assert not logged.text


def test_what_cannot_be_decoded_names_its_line(tmp_path):
    with pytest.raises(LegatoError, match="words, line 3: this is not valid utf-8"):
        decode("é\nè\n".encode() + b"\xe9", "words")
    with pytest.raises(LegatoError, match="mixes UTF-8 with another"):
        decode("é\n".encode() + "café\nthé\n".encode("cp1252"), "words")
    with pytest.raises(LegatoError, match="Unknown --encoding 'base64'"):
        decode(b"a", "words", "base64")
    with pytest.raises(LegatoError, match="Cannot read"):
        read_text(tmp_path / "gone")


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2_is_known_at_every_level(tmp_path, level):
    put_audio(tmp_path)
    (tmp_path / "m.csv.bz2").write_bytes(bz2.compress(as_table(["a"]).encode(), level))
    assert list(open_source(tmp_path / "m.csv.bz2").texts()) == ["a"]
