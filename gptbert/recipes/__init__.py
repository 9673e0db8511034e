"""Pretraining, fine-tuning and planning: short functions that assemble a trainer."""
