# A small Tacotron, which learns to say a small vocabulary on a CPU in minutes
extends: tacotron2-tiny
model: {family: tacotron, decoder: 128, postnet: 128, postnet_layers: 4}
