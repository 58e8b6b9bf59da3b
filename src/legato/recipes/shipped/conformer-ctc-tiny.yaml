# A small Conformer with a CTC head, which learns a small corpus on a CPU in minutes
extends: conformer-ctc
model:
  text: {pieces: 256, algorithm: bpe}
  features: {mels: 40, step_ms: 15}
  masks: {time: 4, time_share: 0.06, frequency: 2, frequency_bins: 7}
  encoder: {width: 96, blocks: 3, heads: 2, kernel: 9, expansion: 2, filters: 24}
train: {steps: 4500}
batch: {seconds: 30}
optimizer: {name: muon, rate: 0.008, weight_decay: 0.05, muon_every: 4}
schedule: {name: linear, warmup: 0.03}
valid: {every: 500}
