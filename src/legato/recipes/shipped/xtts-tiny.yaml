# A small XTTS from scratch, for a small vocabulary on a CPU. It needs --init, a run of dvae-tiny.
extends: xtts
model:
  pieces: 256
  layers: 3
  width: 96
  heads: 4
  dropout: 0.1
  text_stop: true
  conditioning: {seconds: [0.3, 0.5], blocks: 1, latents: 2}
  sampling: {temperature: 0.5, repetition_penalty: 1.0}
train: {steps: 4000}
batch: {seconds: 30}
optimizer: {name: muon, rate: 0.004, weight_decay: 0.4}
schedule: {name: linear, warmup: 0.03}
valid: {every: 500}
