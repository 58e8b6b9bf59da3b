# A small streaming ConvNet, which learns a small corpus on a CPU in minutes
extends: streaming-convnet
model:
  text: {pieces: 256, algorithm: bpe}
  features: {mels: 40, step_ms: 15}
  masks: {time: 4, time_share: 0.06, frequency: 2, frequency_bins: 7}
  loss_per: token
  arch:
    - V -1 NFEAT 1 0
    - PD 0 3 1
    - C2 1 16 5 3 2 2 0 1
    - R
    - LN 1 2
    - PD 0 3 1
    - C2 16 16 5 3 2 2 0 1
    - R
    - DO 0.1
    - LN 1 2
    - TDS 16 7 10 0.1 320 2 0
    - TDS 16 7 10 0.1 320 2 0
    - TDS 16 7 10 0.1 320 2 0
    - TDS 16 7 10 0.1 320 1 0
    - RO 2 1 0 3
    - V 160 -1 1 0
    - L 160 NLABEL
train: {steps: 4000}
batch: {seconds: 45}
augment: {speeds: [0.9, 1.0, 1.1]}
optimizer: {name: muon, rate: 0.008, weight_decay: 0.05, clip: 1.0}
schedule: {name: linear, warmup: 0.03}
valid: {every: 250}
checkpoint: {best: 3}
