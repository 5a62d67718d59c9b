"""Cascade R-CNN with set prediction."""
