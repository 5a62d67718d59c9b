# The HIE paper, for GPUs. It gives no schedule for its detectors, so theirs is CrowdDet's.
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
  frames: 32
  stride: 2
  fps: 25
  size: [320, 352, 384, 416, 448]
  test_size: [320, 352, 384, 416, 448]
  test_flip: true
  expand: 1
  jitter: 0.1

action:
  # AlphAction's SlowFast R101 with dense interaction, trained on AVA.
  start_from: https://drive.usercontent.google.com/download?id=1yqqc2_X6Ywi165PIuq68NdTs2WwMygHh&export=download&confirm=t
  backbone: {kind: slowfast, depth: 101, dilate: true}
  actor: roi
  roi_aligned: false
  scene: none
  interaction: {blocks: PMPM, dense: true, reach: 1}
  hidden: [1024, 1024]
  dropout: 0.2
  backbone_lr: 1
  max_people: 25

train:
  steps: 160000
  batch: 16
  batch_of: clips
  balance: 10
  extra_data: {}
  final: false  # the paper's last training is `true`; first copy the fitted strengths into the rules below
  optimizer: sgd
  lr: 0.01
  weight_decay: 0.0000001
  schedule: steps
  drop_at: [96000, 128000]
  warmup_steps: 2000
  warmup_from: 0.25
  validate_every: 8000

rescore:
  places:
    - {action: walking-up-down-stairs, ground: [stairs, stairway, escalator, step]}
  company:
    - {together: walking-together, alone: walking-alone}
    - {together: running-together, alone: running-alone}
    - {together: gathering, alone: standing-alone}

evaluate:
  protocol: hie
