# The lowest four of wav2vec2's twelve layers (38M parameters), which learn a small corpus on a CPU in minutes
extends: wav2vec2
model: {layers: 4, layer_drop: 0}
init: {drop_source_layers: 1}
train: {steps: 400}
optimizer: {rate: 4.0e-4}
