# A small DeepSpeech, which learns a small corpus on a CPU in minutes
extends: deepspeech
model:
  features: {step_ms: 30, coefficients: 20, preemphasis: 0.97}
  masks: {time: 3, time_share: 0.04, frequency: 0}
  width: 192
  context: 7
  dropout: 0.2
train: {steps: 3000}
batch: {seconds: 60}
augment: {speeds: [0.9, 1.0, 1.1]}
optimizer: {name: muon, rate: 0.006, betas: [0.9, 0.98], weight_decay: 0.1}
schedule: {name: linear, warmup: 0.03}
valid: {every: 250}
checkpoint: {best: 3}
