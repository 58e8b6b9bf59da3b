# Tacotron 2, 29M parameters: a voice from ten hours of recordings or more
model:
  family: tacotron2
  reduction: [[0, 7], [5000, 5], [15000, 3], [30000, 2]]
train: {steps: 100000}
batch: {seconds: 300}
optimizer: {name: adamw, rate: 0.001, betas: [0.9, 0.998], weight_decay: 0.01}
schedule: {name: cosine, warmup: 0.01}
valid: {every: 1000}
