# A small Conformer with a transducer head, which learns a small corpus on a CPU in minutes
extends: conformer-ctc-tiny
model:
  family: conformer-transducer
  predictor: {embedding: 48, width: 48, dropout: 0.3}
  joint: 96
