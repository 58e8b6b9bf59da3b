"""A small XTTS with random weights on LJSpeech, on several ranks of Coqui Trainer. Start it with torchrun.

Its ranks insist on CUDA, so three calls are redirected to Gloo. Its loop and its data are as shipped.
"""

import os
import string
import sys
from pathlib import Path

import tokenizers
import torch
import trainer.trainer
from torch.nn.parallel import DistributedDataParallel
from trainer import Trainer, TrainerArgs
from TTS.config.shared_configs import BaseDatasetConfig
from TTS.tts.configs.xtts_config import XttsAudioConfig
from TTS.tts.datasets import load_tts_samples
from TTS.tts.layers.xtts.trainer.gpt_trainer import GPTArgs, GPTTrainer, GPTTrainerConfig


def use_gloo():
    set_up = trainer.trainer.setup_torch_training_env
    ranks = int(os.environ["WORLD_SIZE"])
    trainer.trainer.setup_torch_training_env = lambda *a, **k: (set_up(*a, **k)[0], ranks)
    trainer.trainer.init_distributed = lambda *_: torch.distributed.init_process_group("gloo")
    trainer.trainer.DDP_th = lambda model, **_: DistributedDataParallel(model)


def stand_ins(folder):
    """For the official files, which are not at hand."""
    folder.mkdir(parents=True, exist_ok=True)
    special = ["[STOP]", "[UNK]", "[SPACE]", "[START]", "[en]"]
    symbols = [*special, *string.ascii_lowercase, *string.punctuation]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, []))
    tokenizer.add_special_tokens(special)
    files = {"tokenizer_file": "vocab.json", "mel_norm_file": "mel_stats.pth", "dvae_checkpoint": "dvae.pth"}
    tokenizer.save(str(folder / "vocab.json"))
    torch.save(torch.ones(80), folder / "mel_stats.pth")
    torch.save({}, folder / "dvae.pth")
    return {key: str(folder / name) for key, name in files.items()}


if __name__ == "__main__":
    corpora, out = map(Path, sys.argv[1:3])
    rank = int(os.environ["RANK"])
    use_gloo()
    sizes = {"gpt_layers": 2, "gpt_n_model_channels": 128, "gpt_n_heads": 2, "gpt_num_audio_tokens": 1026}
    arguments = GPTArgs(
        **stand_ins(out / str(rank)),
        **sizes,
        gpt_start_audio_token=1024,
        gpt_stop_audio_token=1025,
        gpt_use_masking_gt_prompt_approach=True,
        gpt_use_perceiver_resampler=True,
    )
    config = GPTTrainerConfig(
        output_path=str(out),
        model_args=arguments,
        audio=XttsAudioConfig(dvae_sample_rate=22_050),
        batch_size=2,
        num_loader_workers=1,
        run_eval=False,
        optimizer="AdamW",
        optimizer_params={},
    )
    data = BaseDatasetConfig(
        formatter="ljspeech", meta_file_train="metadata.csv", path=str(corpora / "ljspeech"), language="en"
    )
    config.datasets = [data]
    samples, _ = load_tts_samples(config, eval_split=False)
    options = TrainerArgs(rank=rank, use_ddp=True)
    Trainer(options, config, str(out), model=GPTTrainer(config), train_samples=samples).fit()
