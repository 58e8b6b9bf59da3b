# Fine-tunes openai/whisper-small (242M parameters), or any other Whisper
model: {family: whisper, pretrained: openai/whisper-small, language: en}
train: {epochs: 5}
batch: {clips: 16}
optimizer: {name: adamw, rate: 1.0e-5}
schedule: {name: linear, warmup: 0.1}
