# legato train examples/classifier.yaml --train train.jsonl --valid valid.jsonl --out runs/mood
task: classifier.py:Classifier
arguments: {classes: [calm, angry]}
callbacks: [classifier.py:StopWhenPerfect]
log: {to: [classifier.py:Printer], every: 20}
train: {steps: 2000}
batch: {clips: 16}
optimizer: {rate: 0.03}
average: {decay: 0.9}
valid: {every: 20, patience: 5}
