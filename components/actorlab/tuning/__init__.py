"""Hyperparameter search: the search space, the choice of the next trial, and the record of trials."""
