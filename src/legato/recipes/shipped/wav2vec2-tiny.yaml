# Six of wav2vec2's twelve layers (52M parameters), which learn a small corpus on a CPU in minutes
extends: wav2vec2
model: {layers: [0, 1, 2, 3, 10, 11], dropout: 0, layer_drop: 0}
train: {steps: 400}
batch: {clips: 3}
augment: {speeds: [0.9, 1.0, 1.1]}
optimizer: {rate: 2.5e-4}
