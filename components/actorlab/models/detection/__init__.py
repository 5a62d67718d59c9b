"""Person detection: the detectors, their training, their ensembles, and the proposals that they make."""
