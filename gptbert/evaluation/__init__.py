"""Scoring a model on a task, an objective or a benchmark."""
