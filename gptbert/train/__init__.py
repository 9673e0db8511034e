"""The trainer, its step, its hooks and its optimisers."""
