# The autoencoder that makes XTTS's audio codes, 51M parameters
model: {family: dvae}
train: {epochs: 100}
batch: {seconds: auto}
optimizer: {name: adamw, rate: 0.0003, weight_decay: 0.01}
schedule: {name: cosine, warmup: 0.02}
