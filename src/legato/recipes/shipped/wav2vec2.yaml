# Fine-tunes facebook/wav2vec2-base-960h (94M parameters), or any other wav2vec2; the alphabet grows as needed
model: {family: wav2vec2, pretrained: facebook/wav2vec2-base-960h}
train: {epochs: 6}
batch: {clips: 4}
optimizer: {name: adamw, rate: 2.0e-4}
schedule: {name: linear, warmup: 0.1}
