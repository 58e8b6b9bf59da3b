# Fine-tunes openai/whisper-tiny (38M parameters); on a CPU, add model.window=real
extends: whisper
model: {pretrained: openai/whisper-tiny}
train: {epochs: 2}
batch: {clips: 8}
optimizer: {rate: 1.0e-4}
