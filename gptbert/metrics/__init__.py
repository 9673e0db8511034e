"""Scores, computed on the host from predictions and references."""
