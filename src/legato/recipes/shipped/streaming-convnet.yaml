# wav2letter's streaming ConvNet with 500 ms of future context, 115M parameters
model:
  family: streaming-convnet
  text: {tokenizer: sentencepiece, pieces: 9998}
  features: {window: hamming, spectrum: magnitude, peak: false, range_db: null, normalise: local}
  masks: {time: 2, time_frames: 100, time_share: 1.0, frequency: 2, frequency_bins: 27}
  loss_per: root
  arch:
    - V -1 NFEAT 1 0
    - PD 0 5 3
    - C2 1 15 10 1 2 1 0 0
    - R
    - DO 0.1
    - LN 1 2
    - TDS 15 9 80 0.1 0 1 0
    - TDS 15 9 80 0.1 0 1 0
    - PD 0 7 1
    - C2 15 19 10 1 2 1 0 0
    - R
    - DO 0.1
    - LN 1 2
    - TDS 19 9 80 0.1 0 1 0
    - TDS 19 9 80 0.1 0 1 0
    - TDS 19 9 80 0.1 0 1 0
    - PD 0 9 1
    - C2 19 23 12 1 2 1 0 0
    - R
    - DO 0.1
    - LN 1 2
    - TDS 23 11 80 0.1 0 1 0
    - TDS 23 11 80 0.1 0 1 0
    - TDS 23 11 80 0.1 0 1 0
    - TDS 23 11 80 0.1 0 0 0
    - PD 0 10 0
    - C2 23 27 11 1 1 1 0 0
    - R
    - DO 0.1
    - LN 1 2
    - TDS 27 11 80 0.1 0 0 0
    - TDS 27 11 80 0.1 0 0 0
    - TDS 27 11 80 0.1 0 0 0
    - TDS 27 11 80 0.1 0 0 0
    - TDS 27 11 80 0.1 0 0 0
    - RO 2 1 0 3
    - V 2160 -1 1 0
    - L 2160 NLABEL
train: {epochs: 110}
optimizer: {name: sgd, rate: 0.4, clip: 0.5}
schedule: {name: cosine, warmup: 0.01}
