# A small Conformer with a transducer head, which learns a small corpus on a CPU in minutes
extends: conformer-ctc-tiny
model:
  family: conformer-transducer
  # With whole words as pieces, a small transducer learns its few sentences by heart and drops repeats.
  text: {tokenizer: characters}
  predictor: {embedding: 48, width: 32, dropout: 0.3}
  joint: 128
optimizer: {muon_every: 1}
