seed: 0
precision: auto
model:
  family: xtts
  language: en
  pieces: 256
  layers: 1
  width: 8
  heads: 2
  dropout: 0.1
  text_weight: 0.01
  text_stop: true
  checkpointing: false
  conditioning:
    seconds:
    - 0.3
    - 0.5
    blocks: 1
    latents: 2
  limits:
    seconds: 11.6
    shortest_seconds: 0.5
    tokens: 200
  sampling:
    temperature: 0.5
    top_k: 50
    top_p: 0.85
    repetition_penalty: 1.0
task: null
arguments: {}
callbacks: []
init:
  drop_source_layers: 0
  freeze: 0
train:
  steps: 5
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
  name: muon
  rate: 0.004
  betas:
  - 0.9
  - 0.96
  epsilon: 1.0e-08
  momentum: 0.0
  weight_decay: 0.4
  clip: 1.0
average:
  decay: null
schedule:
  name: linear
  warmup: 0.03
  warmup_hours: null
  warmup_steps: null
  floor: 0.01
valid:
  every: 500
  share: null
  patience: null
checkpoint:
  every: 1000
  keep: 1
  best: 1
log:
  every: 50
  to: []
speed:
  compile: auto
  graphs: false
  shapes: null
sync:
  mode: exact
  every: 4
  momentum: 0.25
  timeout: 300.0
