# A small DVAE, which learns to code a few voices on a CPU in minutes, for xtts-tiny
extends: dvae
model: {width: 64, blocks: 2, codes: 64, code_width: 3}
train: {steps: 2000}
batch: {seconds: 30}
optimizer: {rate: 0.003}
schedule: {name: linear}
valid: {every: 500}
