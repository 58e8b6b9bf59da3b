seed: 0
precision: fp32
model:
  family: conformer-ctc
  limits:
    seconds: 60.0
    shortest_seconds: 0.0
    tokens: 1500
    fewest_tokens: 1
  loss_per: token
  text:
    tokenizer: sentencepiece
    pieces: 256
    algorithm: bpe
    file: null
    lexicon: null
    lowercase: true
  features:
    kind: log-mel
    sample_rate: 16000
    window_ms: 25.0
    step_ms: 15.0
    mels: 20
    coefficients: 26
    preemphasis: 0.97
    peak: true
    window: hann
    spectrum: power
    range_db: 80.0
    normalise: clip
    local_frames: 300
  masks:
    time: 0
    time_frames: 100
    time_share: 0.06
    frequency: 0
    frequency_bins: 7
  encoder:
    width: 16
    blocks: 1
    heads: 2
    kernel: 5
    expansion: 2
    filters: 4
    norm: layer
    dropout: 0.0
task: null
arguments: {}
callbacks: []
init:
  drop_source_layers: 0
  freeze: 0
train:
  steps: 60
  epochs: null
data:
  weights: null
  window_hours: null
check:
  most_lost: 0.05
  strict: false
batch:
  seconds: 6.0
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
  name: adamw
  rate: 0.02
  betas:
  - 0.9
  - 0.98
  epsilon: 1.0e-08
  momentum: 0.0
  weight_decay: 0.05
  clip: 1.0
average:
  decay: null
schedule:
  name: constant
  warmup: 0.0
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
  every: 20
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
