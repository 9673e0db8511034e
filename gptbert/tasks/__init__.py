"""Pretraining objectives and fine-tuning tasks."""
