# actorlab writes its own stages, with the files that params.yaml names. It keeps the stages and deps that you add.
# If DVC misses a file that params.yaml no longer names, run `actorlab sync`.
stages:
  actorlab-sync:
    cmd: actorlab sync
    outs:
      - .actorlab/code/py.typed:
          cache: false
          persist: true
  prepare:
    cmd: actorlab prepare
    deps:
      - data
      - .actorlab/code/py.typed
      - .actorlab/code/pipeline/stages/prepare.py
      - .actorlab/code/pipeline/datasets.py
      - .actorlab/code/data
      - .actorlab/code/video
    params:
      - data
      - store
    outs:
      - prepared
      - reports/data
  train-detector:
    cmd: actorlab train-detector
    deps:
      - prepared
      - .actorlab/code/pipeline/stages/train_detector.py
      - .actorlab/code/models/detection
      - .actorlab/code/models/pretrained.py
      - .actorlab/code/models/weights.py
      - .actorlab/code/training
      - .actorlab/code/evaluation
      - .actorlab/code/data
      - .actorlab/code/video
    params:
      - detector
    outs:
      - models/detector:
          persist: true
  propose:
    cmd: actorlab propose split=val
    deps:
      - prepared
      - models/detector
      - .actorlab/code/pipeline/stages/propose.py
      - .actorlab/code/models/detection
      - .actorlab/code/models/pretrained.py
      - .actorlab/code/models/weights.py
      - .actorlab/code/training
      - .actorlab/code/evaluation
      - .actorlab/code/data
      - .actorlab/code/video
    params:
      - propose
    outs:
      - proposals
      - reports/detector/index.html
    metrics:
      - reports/detector/metrics.json
  bank:
    cmd: actorlab bank
    deps:
      - prepared
      - proposals
      - .actorlab/code/pipeline/stages/bank.py
      - .actorlab/code/pipeline/action_training.py
      - .actorlab/code/config/settings.py
      - .actorlab/code/models/action
      - .actorlab/code/models/pretrained.py
      - .actorlab/code/models/weights.py
      - .actorlab/code/training
      - .actorlab/code/evaluation
      - .actorlab/code/data
      - .actorlab/code/video
      - .actorlab/code/models/detection/sources.py
    params:
      - seed
      - clip
      - action
      - train
    outs:
      - bank
  train-action:
    cmd: actorlab train-action
    deps:
      - prepared
      - bank
      - .actorlab/code/pipeline/stages/train_action.py
      - .actorlab/code/pipeline/action_training.py
      - .actorlab/code/config/settings.py
      - .actorlab/code/models/action
      - .actorlab/code/models/pretrained.py
      - .actorlab/code/models/weights.py
      - .actorlab/code/training
      - .actorlab/code/evaluation
      - .actorlab/code/data
      - .actorlab/code/video
    params:
      - seed
      - clip
      - action
      - train
    outs:
      - models/action
  evaluate:
    cmd: actorlab evaluate split=val model=models/action
    deps:
      - prepared
      - proposals
      - models/action
      - .actorlab/code/pipeline/stages/evaluate.py
      - .actorlab/code/reports
      - .actorlab/code/pipeline/scoring.py
      - .actorlab/code/models/action
      - .actorlab/code/models/pretrained.py
      - .actorlab/code/models/weights.py
      - .actorlab/code/training
      - .actorlab/code/evaluation
      - .actorlab/code/data
      - .actorlab/code/video
    params:
      - rescore
      - evaluate
    outs:
      - reports/val/index.html
      - reports/val/made-from.txt
    metrics:
      - reports/val/metrics.json
  register:
    cmd: actorlab register model=models/action
    deps:
      - models/detector
      - proposals
      - models/action
      - reports/val/made-from.txt
      - reports/val/metrics.json
      - .actorlab/code/pipeline/stages/register.py
      - .actorlab/code/inference
      - .actorlab/code/pipeline/scoring.py
      - .actorlab/code/models/action
      - .actorlab/code/models/pretrained.py
      - .actorlab/code/models/weights.py
      - .actorlab/code/training
      - .actorlab/code/evaluation
      - .actorlab/code/data
      - .actorlab/code/video
    params:
      - name
      - rescore
      - evaluate
    outs:
      - runs/registered.txt:
          cache: false
