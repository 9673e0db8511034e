"""`check`: the main job on this machine's fast path, beside a float32 reference."""
