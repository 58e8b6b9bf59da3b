seed: 0
precision: auto
model:
  family: tacotron2
  text:
    language: en
    expand: true
    phonemes: false
  audio:
    sample_rate: 22050
    fft: 512
    window: 512
    hop: 192
    mels: 16
    lowest_hz: 0.0
    highest_hz: 8000.0
    preemphasis: 0.0
    reference_db: 20.0
    range_db: 100.0
    peak: 4.0
    trim_db: 60.0
    power: 1.2
    iterations: 60
  limits:
    seconds: 20.0
    shortest_seconds: 0.2
    tokens: 400
    fewest_tokens: 1
  reduction:
  - - 0
    - 4
  encoder: 8
  prenet:
  - 8
  - 8
  decoder: 8
  postnet: 8
  postnet_layers: 3
  attention:
    width: 8
    filters: 4
    reach: 7
    norm: sigmoid
  speaker: 4
  norm: layer
  dropout: 0.1
  prenet_dropout: 0.5
  cell_dropout: 0.1
  speaking_dropout: false
  loss:
    decoder: 0.25
    postnet: 0.25
    change: 0.0
    ssim: 0.0
    guide: 5.0
    guide_width: 0.4
    stop_weight: 10.0
    separate_stop: true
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
  - 0.98
  epsilon: 1.0e-08
  momentum: 0.0
  weight_decay: 0.01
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
  mode: exact
  every: 4
  momentum: 0.25
  timeout: 300.0
