"""Tacotron 2 on LJSpeech with coqui-tts, as in its recipe."""

import sys
from pathlib import Path

from trainer import Trainer, TrainerArgs
from TTS.config.shared_configs import BaseDatasetConfig
from TTS.tts.configs.tacotron2_config import Tacotron2Config
from TTS.tts.datasets import load_tts_samples
from TTS.tts.models.tacotron2 import Tacotron2

from benchmarks.trainers import tally

if __name__ == "__main__":
    corpora, out = map(Path, sys.argv[1:3])
    data = BaseDatasetConfig(
        formatter="ljspeech", meta_file_train="metadata.csv", path=str(corpora / "ljspeech")
    )
    config = Tacotron2Config(
        batch_size=8,
        num_loader_workers=4,
        r=7,
        run_eval=False,
        test_sentences=[],
        text_cleaner="english_cleaners",
        output_path=str(out),
        datasets=[data],
    )
    samples, _ = load_tts_samples(config, eval_split=False)
    out.mkdir(parents=True, exist_ok=True)
    config.save_json(out / "tacotron.json")
    counting = tally.counting(Trainer, out, lambda batch: batch["mel_lengths"].sum() * 256)
    counting(TrainerArgs(), config, str(out), model=Tacotron2(config), train_samples=samples).fit()
