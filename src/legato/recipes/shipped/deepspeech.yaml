# DeepSpeech as in Coqui STT, 47M parameters; it streams
model:
  family: deepspeech
  features:
    {kind: mfcc, window_ms: 32, step_ms: 20, mels: 40, spectrum: magnitude,
     preemphasis: 0, peak: false, range_db: null, normalise: none}
  masks: {time: 0, frequency: 0}
train: {epochs: 75}
optimizer: {name: adam, rate: 0.0003, betas: [0.9, 0.999]}
schedule: {name: cosine, warmup: 0.02}
