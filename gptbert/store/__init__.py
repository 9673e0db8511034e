"""Files, format versions and saved weights."""
