import errno
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from synthetic import RATE, snapshot, tone, write_corpus

import legato
from legato import LegatoError
from legato.store.derived import derive
from legato.store.packing import open_source


def test_clips_are_the_same_across_many_shards(manifest, store, tmp_path, monkeypatch):
    monkeypatch.setattr("legato.store.blocks.FEWEST_ROWS", 3)
    monkeypatch.setattr("legato.store.index.BATCH", 7)
    sharded = legato.pack(manifest, tmp_path / "store")
    assert len(list(sharded.path.glob("*.pcm"))) > 5
    assert sharded.fingerprint == store.fingerprint
    assert all(np.array_equal(a.audio(), b.audio()) for a, b in zip(sharded, store, strict=True))


def test_the_cache_packs_again_only_when_audio_or_rate_changes(tmp_path):
    manifest = write_corpus(tmp_path, 3)
    first = open_source(manifest, RATE)
    assert open_source(manifest, RATE).path == first.path
    assert open_source(manifest, 8000).sample_rate == 8000
    soundfile.write(tmp_path / "clip1.wav", tone(500, 3), RATE)
    assert open_source(manifest, RATE)[1].seconds == 3 != first[1].seconds


def test_a_moved_corpus_keeps_its_fingerprint(manifest, store, tmp_path):
    shutil.copytree(manifest.parent, tmp_path / "moved")
    assert open_source(tmp_path / "moved" / manifest.name).fingerprint == store.fingerprint


def test_pack_never_overwrites(manifest, held_out, store, tmp_path):
    before = snapshot(store.path)
    assert len(legato.pack(manifest, store.path)) == len(store)
    with pytest.raises(LegatoError, match="another corpus"):
        legato.pack(held_out, store.path)
    with pytest.raises(LegatoError, match="is not a store"):
        legato.pack(manifest, held_out.parent)
    assert snapshot(store.path) == before


def test_too_little_space_is_found_before_decoding(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(LegatoError, match="needs about"):
        legato.pack(manifest, tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_leaves_nothing_behind(manifest, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("legato.store.parts.PartWriter._encoded", full)
    with pytest.raises(LegatoError, match="the disk is full"):
        legato.pack(manifest, tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_damaged_and_newer_stores_are_recognised(store, tmp_path):
    copy = shutil.copytree(store.path, tmp_path / "store")
    (copy / "audio-00000.pcm").write_bytes(b"short")
    with pytest.raises(LegatoError, match="damaged"):
        legato.Store(copy)
    (copy / "store.json").write_text(json.dumps({"kind": "store", "version": 99}))
    with pytest.raises(LegatoError, match="Upgrade"):
        legato.Store(copy)


def test_a_store_at_the_wrong_rate_is_refused(store):
    with pytest.raises(LegatoError, match="--sample-rate 8000"):
        open_source(store.path, 8000)


def test_a_derived_column_is_computed_once_for_each_setting(store):
    calls = []

    def compute(clips):
        calls.append(len(clips))
        return [np.full((clip.position % 3, 2), clip.position) for clip in clips]

    for settings in "a", "a", "b":
        column = derive(store, "pairs", settings, compute)
        assert column[5].tolist() == [[5, 5], [5, 5]]
        assert column[6].shape == (0, 2)
    assert calls == [40, 40]
