# Tacotron, 7M parameters, whose postnet makes the whole spectrum for Griffin-Lim
extends: tacotron2
model:
  family: tacotron
  audio: {fft: 2048, hop: 275, window: 1100, preemphasis: 0.98}
  encoder: 256
  prenet: [256, 128]
  decoder: 256
  postnet: 256
  postnet_layers: 8
