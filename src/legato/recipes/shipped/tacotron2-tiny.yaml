# A small Tacotron 2, which learns to say a small vocabulary on a CPU in minutes
extends: tacotron2
model:
  audio: {sample_rate: 16000, fft: 512, window: 512, hop: 192, mels: 64, power: 1.2}
  reduction: [[0, 4]]
  encoder: 96
  prenet: [96, 64]
  decoder: 192
  postnet: 96
  postnet_layers: 3
  attention: {width: 64, filters: 16, reach: 7}
  speaker: 32
  dropout: 0.1
train: {steps: 1500}
batch: {seconds: 50}
optimizer: {name: muon, rate: 0.004, betas: [0.9, 0.98]}
schedule: {name: linear, warmup: 0.03}
valid: {every: 500}
