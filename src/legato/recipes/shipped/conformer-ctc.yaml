# Conformer-S with a CTC head, 8.8M parameters, for 100 hours of speech or more
model:
  family: conformer-ctc
  text: {tokenizer: sentencepiece, pieces: 1024}
train: {epochs: 100}
batch: {seconds: auto}
augment: {speeds: [0.9, 1.0, 1.1]}
optimizer: {name: adamw, rate: 0.001, weight_decay: 0.01}
schedule: {name: cosine, warmup: 0.05}
