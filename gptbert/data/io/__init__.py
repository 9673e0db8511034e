"""Files, tables and TensorFlow Datasets, as records."""
