seed: 0
precision: fp32
model: null
task: null
arguments: {}
callbacks: []
init:
  drop_source_layers: 0
  freeze: 0
train:
  steps: 8
  epochs: null
data:
  weights: null
  window_hours: null
check:
  most_lost: 0.05
  strict: false
batch:
  seconds: 5.0
  clips: null
  memory_gb: auto
augment:
  noise:
    source: null
    share: 0.5
    snr_db:
    - 5.0
    - 20.0
  rooms:
    source: null
    share: 0.5
  speeds:
  - 1.0
optimizer:
  name: radam
  rate: 0.01
  betas:
  - 0.9
  - 0.98
  epsilon: 1.0e-08
  momentum: 0.0
  weight_decay: 0.0
  clip: 1.0
average:
  decay: 0.9
schedule:
  name: constant
  warmup: 0.0
  warmup_hours: null
  warmup_steps: null
  floor: 0.01
valid:
  every: null
  share: null
  patience: null
checkpoint:
  every: 1000
  keep: 2
  best: 1
log:
  every: 50
  to: []
speed:
  compile: auto
  graphs: false
  shapes: null
sync:
  mode: local
  every: 2
  momentum: 0.25
  timeout: 300.0
