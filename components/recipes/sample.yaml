# For the generated sample: a tiny ResNet, trained from nothing on a CPU.
seed: 0
name: action

data:
  validation: 0.2

store:
  quantizer: 21

propose:
  boxes: truth

clip:
  frames: 4
  stride: 1
  fps: 10
  size: 32
  expand: 1.5
  scene_zoom: 1.1
  flip_swaps: [[walk left, walk right]]

action:
  backbone:
    name: test_resnet
    pretrained: false
    temporal_kernels: [3, 3, 3, 1, 1]
  dropout: 0
  backbone_lr: 1

train:
  steps: 1000
  batch: 6
  batch_of: clips
  micro_batch: 6
  lr: 0.003
  max_grad_norm: 1
  warmup_steps: 50
  validate_every: 250
  checkpoint_every: 250

evaluate:
  protocol: ava-uncapped
