"""What long sequences cost: plain attention's FLOPs by XLA's count, and the peak memory of a model with one layer.

python -m benchmarks.long_contexts
"""

import resource
import tempfile
from typing import Any

from benchmarks.sides import in_new_process

_LENGTH, _COUNTED = 8192, 2048


def flops(direction: Any, window: int | None, chunk: int) -> float:
    import jax
    import jax.numpy as jnp

    from gptbert.nn.attention import Visibility, plain
    from gptbert.nn.chunks import in_chunks

    visible = Visibility(direction, window)

    def attend(q: Any, k: Any, v: Any, queries: Any, keys: Any) -> Any:
        return plain(q, k, v, visible.mask(queries[None], _COUNTED, keys), lambda weights: weights)

    def unrolled(*inputs: Any) -> Any:
        with jax.disable_jit():  # XLA counts a loop's body once
            return in_chunks(attend, *inputs, visible.reach(), chunk)  # type: ignore[call-arg, arg-type]

    queries, keys = (jnp.zeros(shape) for shape in [(1, _COUNTED, 12, 64), (1, 12, _COUNTED, 64)])
    cost: Any = jax.jit(unrolled).lower(queries, keys, keys).cost_analysis()
    return cost["flops"]


def peak_gib(work: str, out: str) -> float:
    """Training comes first, and leaves the model."""
    import gptbert as gb

    if work == "train":
        data, arch = [{"text": "ab " * _LENGTH}], gb.preset("gpt-modern", layers=1, context=_LENGTH)
        step: dict[str, Any] = {"batch_size": 1, "steps": 1, "optimizer": "adamw", "holdout": 0}
        gb.pretrain(gb.Pretrain(arch=arch, tokenizer="bytes", data=data, out=out, **step))
    if work == "embed":
        gb.load(out).embed("a" * (_LENGTH - 2))
    if work == "generate":
        gb.load(out).generate("a" * (_LENGTH - 4), 2)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    whole = flops("bidirectional", None, _COUNTED)
    for pattern in [("causal", None), ("causal", 256), ("bidirectional", 65)]:
        print(f"{pattern[0]}, window {pattern[1]}: {flops(*pattern, 128) / whole:.3f} of the whole matrix's FLOPs")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("train", "embed", "generate"):
            print(f"{name} at {_LENGTH:,} tokens: {in_new_process(peak_gib, name, folder):.2f} GiB")
