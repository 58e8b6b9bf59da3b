import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from synthetic import RATE, tone

from legato.decoding.pauses import pieces


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.001, round(seconds * RATE)).astype(np.float32)


@given(
    st.lists(st.tuples(st.floats(0.1, 1.5), st.floats(0.1, 9)), min_size=4, max_size=25), st.integers(1, 30)
)
@example([(1.5, 0.25), (1.0, 1.0), (1.0, 1.0), (1.0, 1.0)], 1)
def test_no_word_is_cut_or_lost_and_no_piece_is_too_long(timings, blocks):
    audio = np.concatenate(
        [*(part for word, pause in timings for part in (tone(700, word), hiss(pause))), hiss(3)]
    )
    parts = list(cut(np.array_split(audio, blocks), RATE, longest=2.5))
    assert max(map(len, parts)) <= 2.5 * RATE
    assert sum((np.abs(part) > 0.1).sum() for part in parts) == (np.abs(audio) > 0.1).sum()
    loud = [np.flatnonzero(np.abs(part) > 0.1) for part in parts]
    assert sum(1 + (np.diff(samples) > 100).sum() for samples in loud) == len(timings)


def cut(*arguments, **keywords):
    return [piece for _, piece in pieces(*arguments, **keywords)]


def test_a_short_recording_is_left_whole():
    audio = np.concatenate([hiss(1), tone(700, 0.3), hiss(1), tone(700, 0.3)])
    (piece,) = cut([audio], RATE, longest=3)
    np.testing.assert_array_equal(piece, audio)


def test_sound_without_a_pause_is_cut_and_all_kept():
    audio = tone(700, 30) * (1.5 + np.sin(np.arange(30 * RATE) / 300)).astype(np.float32) / 2
    parts = list(cut([audio], RATE, longest=4))
    assert max(map(len, parts)) <= 4 * RATE
    np.testing.assert_array_equal(np.concatenate(parts), audio)


def test_long_silence_gives_nothing():
    assert list(cut([hiss(60), np.zeros(60 * RATE, np.float32)], RATE, longest=3)) == []
