# Fine-tunes the GPT of XTTS v2 (441M parameters). It needs --init, a folder of the official files.
model: {family: xtts, language: en}
train: {epochs: 10}
batch: {seconds: 200}
optimizer: {name: adamw, rate: 5.0e-6, betas: [0.9, 0.96], weight_decay: 0.01}
schedule: {name: constant, warmup: 0.02}
checkpoint: {keep: 1}
