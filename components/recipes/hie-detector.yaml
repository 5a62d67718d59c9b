# The HIE paper's ensemble, for GPUs. It gives no schedule, so this is CrowdDet's. Actions are as in `default`.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

detector:
  members:
    resnet152: {network: {backbone: resnet152.tv_in1k}}
    resnext101: {network: {backbone: resnext101_32x8d.tv_in1k}}
  extra_data: {}  # the paper adds CrowdHuman: import it into data/crowdhuman, and write {crowdhuman: 0.55}
  backbone_lr: 1
  network:
    stages: 3
    instances: 2
    refine: true
    set_nms: true
    kd: 0.1
  train:
    steps: 80000  # 30 passes over HiEve's 27,000 frames and CrowdHuman's 15,000
    batch: 16
    optimizer: sgd
    lr: 0.02
    weight_decay: 0.0001
    schedule: steps
    drop_at: [64000, 72000]
    warmup_steps: 800
    validate_every: 4000

propose:
  boxes: detector
  every: 1

clip:
  frames: 16
  stride: 4
  size: 224
  test_size: 256
  expand: 1.5
  flip: true
  flip_swaps: []

action:
  backbone:
    name: resnet50.a1_in1k
    dilate: true
  scene: true
  dropout: 0.3
  backbone_lr: 0.03

train:
  steps: 10000
  batch: 16
  micro_batch: 4
  lr: 0.002
  max_grad_norm: 1
  warmup_steps: 500

evaluate:
  protocol: hie
