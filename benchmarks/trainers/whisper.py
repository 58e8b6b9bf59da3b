"""Whisper-tiny on AN4 with Hugging Face's Trainer, as in its fine-tuning guide."""

import json
import sys
from pathlib import Path

import soundfile
import torch
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

NAME = "openai/whisper-tiny"

if __name__ == "__main__":
    corpora, out = map(Path, sys.argv[1:3])
    processor = WhisperProcessor.from_pretrained(NAME, language="en", task="transcribe")

    def collate(rows):
        audio = [soundfile.read(corpora / "an4" / row["audio_filepath"])[0] for row in rows]
        batch = processor(audio, sampling_rate=16_000, return_tensors="pt")
        text = processor.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]}

    arguments = Seq2SeqTrainingArguments(
        str(out),
        per_device_train_batch_size=2,
        learning_rate=1e-5,
        remove_unused_columns=False,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    rows = [json.loads(line) for line in (corpora / "an4/train.jsonl").open()]
    model = WhisperForConditionalGeneration.from_pretrained(NAME)
    Seq2SeqTrainer(model, arguments, collate, rows).train()
