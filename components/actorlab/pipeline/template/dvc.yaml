# Each stage depends on the settings that it reads, and on its code.
stages:
  prepare:
    cmd: actorlab prepare
    deps: [data, flows/prepare.py, components/data, components/video, components/reports]
    params: [data, store]
    outs: [prepared, reports/data]
  train-detector:
    cmd: actorlab train-detector
    deps:
      - data
      - prepared
      - flows/train_detector.py
      - components/data
      - components/video
      - components/detection
      - components/training
      - components/platform/workers.py
      - components/metrics
      - components/hardware.py
      - components/weights.py
      - components/timm_models.py
    params: [detector]
    # Not deleted before a run, so that a clone reuses the members that have not changed.
    outs: [models/detector: {persist: true}]
  propose:
    cmd: actorlab propose split=val
    deps:
      - data
      - prepared
      - models/detector
      - flows/propose.py
      - components/data
      - components/video
      - components/detection
      - components/metrics
      - components/reports
    params: [propose]
    outs: [proposals, reports/detector/index.html]
    metrics: [reports/detector/metrics.json]
  bank:
    cmd: actorlab bank
    deps:
      - data
      - prepared
      - proposals
      - flows/bank.py
      - flows/train_action.py
      - components/settings.py
      - components/hardware.py
      - components/data
      - components/video
      - components/action
      - components/training
    params: [seed, clip, action, train]
    outs: [bank]
  train-action:
    cmd: actorlab train-action
    deps:
      - prepared
      - bank
      - flows/train_action.py
      - components/data
      - components/video
      - components/action
      - components/training
      - components/platform/workers.py
      - components/settings.py
      - components/metrics
      - components/hardware.py
      - components/weights.py
      - components/timm_models.py
      - components/hub_models.py
    params: [seed, clip, action, train]
    outs: [models/action]
  evaluate:
    cmd: actorlab evaluate split=val model=models/action
    deps:
      - data
      - prepared
      - proposals
      - models/action
      - flows/evaluate.py
      - components/data
      - components/video
      - components/action
      - components/metrics
      - components/detection
      - components/reports
      - components/hardware.py
    params: [rescore, evaluate]
    outs: [reports/val/index.html]
    metrics: [reports/val/metrics.json]
  register:
    cmd: actorlab register model=models/action
    deps: [data, models/action, models/detector, proposals, reports/val/metrics.json, flows/register.py, components/inference]
    params: [name, rescore]
