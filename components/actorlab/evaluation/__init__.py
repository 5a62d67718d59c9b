"""Metrics and the decisions made from them: matching, mAP protocols, error analysis, comparison and promotion."""
