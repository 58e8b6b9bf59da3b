"""How numbers and abbreviations are spelt out for a voice, and where that is in doubt."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from legato.text.cleaning import clean, clean_by
from legato.text.rules import TextRules


@pytest.mark.parametrize(
    ("language", "text", "spoken"),
    [
        ("en", "In the 1990s, the '80s", "in the nineteen nineties, the eighties"),
        ("en", "It stood 12 ft. high on Main St.", "it stood twelve feet high on main street."),
        ("en", "Visit St. Paul with Dr. Lee", "visit saint paul with doctor lee"),
        ("en", "On Elm Dr. in Ft. Worth", "on elm drive in fort worth"),
        ("en", "Elm St. is off Main St. It ends", "elm street is off main street. it ends"),
        ("en", "Dec. 1st, 10.30 a.m.", "december first, ten thirty a.m."),
        ("en", "1 kg at -5°C", "one kilogram at minus five degrees celsius"),
        ("en", "$0.50, £1 or $2.5 million", "fifty cents, one pound or two point five million dollars"),
        ("en", "At 3:05pm or 9:00", "at three oh five pm or nine o'clock"),
        ("en", "No. 7 is 10 000 of 3D", "number seven is ten thousand of three d"),
        ("de", "27,50 € ab 14:30 Uhr", "siebenundzwanzig euro fünfzig ab vierzehn uhr dreißig"),
        ("de", "Am 3. Mai 1990 um 1 Uhr", "am dritten mai neunzehnhundertneunzig um ein uhr"),
        ("de", "Der 2. Tag in der 7. Klasse", "der zweite tag in der siebten klasse"),
        ("de", "z. B. 1.200 km", "zum beispiel eintausendzweihundert kilometer"),
        ("de", "1 % oder 5%.", "ein prozent oder fünf prozent."),
        ("de", "Es waren 4.", "es waren vier."),
        ("fr", "10\u202f000 ou 2,5 %", "dix mille ou deux virgule cinq pour cent"),
    ],
)  # fmt: skip
def test_a_sure_reading(language, text, spoken):
    assert clean_by(TextRules(), text, language) == (spoken, [], [])


@pytest.mark.parametrize(
    ("language", "text", "spoken", "guess"),
    [
        ("de", "Das ist mein 4. Versuch", "das ist mein vierter versuch", "4. Versuch"),
        ("de", "sein 2. Buch", "sein zweites buch", "2. Buch"),
        ("en", "pages 10-15", "pages ten to fifteen", "10-15"),
        ("ru", "2 книги", "два книги", "2"),
    ],
)
def test_a_guess_is_noted(language, text, spoken, guess):
    assert clean_by(TextRules(), text, language) == (spoken, [], [guess])


@pytest.mark.parametrize(
    ("language", "text", "place"),
    [
        ("hi", "पास २५ रुपये", "२५"),
        ("kab", "25", "25"),  # num2words would take it for the first two letters
        ("en", "version 1.2.3", "1.2.3"),
        ("en", "on 3/4", "3/4"),
        ("en", "call 555-1234", "555-1234"),
        ("en", "about 10k", "10k"),
        ("en", "add ½ cup", "½"),
        ("de", "Es waren 4. Dann ging er", "4. Dann"),
        ("fr", "le 1er mai", "1er"),
        ("fr", "à 14:30", "14:30"),
        ("fr", "à 5 km", "5 km"),
        ("es", "son 5 €", "5 €"),
        ("ru", "3,5", "3,5"),
    ],
)
def test_an_unknown_reading_is_noted(language, text, place):
    assert clean_by(TextRules(), text, language).unspelt == [place]


def test_a_language_may_be_named_in_any_way():
    assert {clean("21", name) for name in ("de", "de_AT", "German")} == {"einundzwanzig"}


PARTS = [*"0129.,:/-' $€%°sİ²", "1990", "th", " ft", "St.", "Uhr", "der ", " Mai", "9" * 5000, "٣"]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(PARTS), max_size=8).map("".join), st.sampled_from(["en", "de", "ja", "ar", "tr"])
)
def test_no_digit_is_left_unreported(text, language):
    cleaned = clean_by(TextRules(), text, language)
    assert cleaned.unspelt or not any(map(str.isdigit, cleaned.text))
