"""Continuing prompts, by sampling or by beam search."""

import collections
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array

from gptbert.console import progress
from gptbert.errors import require
from gptbert.inference.caching import Ids, by_shared_prefix, cache_of, can_cache, require_causal
from gptbert.inference.decoder import Decoder, rounded
from gptbert.inference.runner import Runner
from gptbert.inference.sampling import Decoding, choose
from gptbert.store.weights import on_host
from gptbert.tasks.batching import fixed_lengths, padded_length
from gptbert.tasks.parts import note_untrained_positions
from gptbert.text.tokenizer import Tokenizer

OnText = Callable[[int, str], None]  # a prompt's number, and the next piece of its continuation

_LEAD = 8  # tokens of the prompt that are decoded with the new ones, whose spacing may depend on them


class _Continuation:
    def __init__(self, tokenizer: Tokenizer, prompt: Ids, stop: Sequence[str]) -> None:
        # With byte fallback, half a character would spoil all the bytes that follow it.
        leads = [prompt[-length:] for length in range(_LEAD, _LEAD + 4)]
        self._lead = next((each for each in leads if not tokenizer.decode(each).startswith("\ufffd")), leads[0])
        self._tokenizer, self._stop = tokenizer, stop
        self._before, self._ends = tokenizer.decode(self._lead), {tokenizer.specials.get("end"), *tokenizer.usage.stops}

    def may_end(self, token: int) -> bool:
        return token in self._ends or bool(self._stop)

    def read(self, new: Ids) -> tuple[str, bool]:
        """The text of these new tokens, and whether it has ended."""
        ended = new[-1] in self._ends
        text = self._tokenizer.decode(self._lead + new[: len(new) - ended])[len(self._before) :]
        cut = min((text.index(stop) for stop in self._stop if stop in text), default=None)
        return text[:cut], ended or cut is not None

    def settled(self, text: str) -> str:
        """Without what later tokens may change: half a character, spacing, or the beginning of a stop string."""
        text = text.rstrip("\ufffd '")
        starts = (len(text) - size for stop in self._stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: min(starts, default=None)]


def generate(runner: Runner, prompts: Sequence[Ids], decoding: Decoding, on_text: OnText | None = None) -> list[str]:
    model = runner.model
    require_causal(model, "Generating")
    needed, context = max(map(len, prompts)) + decoding.max_new_tokens, model.config.context
    require(
        needed <= context, f"The prompt and the new tokens make {needed}, over the context of {context}; ask for fewer."
    )
    note_untrained_positions(model, needed - 1)
    readers, keys_N2 = (
        [_Continuation(model.tokenizer, ids, decoding.stop) for ids in prompts],
        _keys(prompts, decoding.seed),
    )
    texts, done = [""] * len(prompts), 0
    with progress("Generating", len(prompts), transient=True, hidden=on_text is not None) as show:
        for numbers, padded, decoder in _decoders(runner, prompts, decoding):
            own = [readers[number] for number in numbers]
            if decoding.beams > 1:
                pieces = enumerate(_search(decoder, own, decoding))
            else:
                pieces = _sample(decoder, own, decoding, keys_N2[padded], eager=on_text is not None)  # type: ignore[assignment]
            for row, piece in pieces:
                texts[numbers[row]] += piece
                if on_text and piece:
                    on_text(numbers[row], piece)
            show(done := done + len(numbers), f"{done:,} of {len(prompts):,}")
    return texts


def _keys(prompts: Sequence[Ids], seed: int) -> np.ndarray:
    """A prompt's random key depends only on the seed, the prompt, and how many copies of it came before."""
    seen: collections.Counter[Ids] = collections.Counter()
    digests = []
    for ids in prompts:
        digests.append(hashlib.sha256(np.array([seed, seen[ids], *ids], "<i8").tobytes()).digest()[:8])
        seen[ids] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def _decoders(
    runner: Runner, prompts: Sequence[Ids], decoding: Decoding
) -> Iterator[tuple[list[int], list[int], Decoder]]:
    """Prompts of similar length share a batch, which is padded with copies."""
    caches, model, beams = can_cache(runner.model), rounded(runner.model), decoding.beams

    def padded(length: int, limit: int) -> int:
        return int(fixed_lengths([length], limit)[0]) if runner.compiles_slowly else padded_length(length, limit)

    for prefix, group in by_shared_prefix(prompts) if caches else [((), list(range(len(prompts))))]:
        cache = cache_of(model.network(), model.params, prefix) if caches else None
        group.sort(key=lambda number: -len(prompts[number]))
        longest = max(len(prompts[group[0]]), runner.longest * runner.compiles_slowly)
        total = padded(longest + decoding.max_new_tokens, model.config.context)
        usual = (64 if runner.compiles_slowly else 16) // beams
        # Choosing among beams copies the cache.
        rows = runner.batch_rows(len(group), runner.most_rows(usual, total, 2 * beams if beams > 1 else 1, caches))
        for start in range(0, len(group), rows):
            numbers = group[start : start + rows]
            if not runner.compiles_slowly:  # each batch gets a length of its own
                longest = len(prompts[numbers[0]])
                total = padded(longest + decoding.max_new_tokens, model.config.context)
            filled = numbers + numbers[-1:] * (rows - len(numbers))
            lengths = (len(prefix), padded(longest - len(prefix), total), total)
            yield numbers, filled, Decoder(model, [prompts[number] for number in filled], *lengths, cache)


def _sample(
    decoder: Decoder, readers: list[_Continuation], decoding: Decoding, keys_B2: np.ndarray, eager: bool
) -> Iterator[tuple[int, str]]:
    """Each row's text: when it is whole or, if `eager`, in pieces as they settle."""
    top_p = None if decoding.top_p in (None, 1) else np.float32(decoding.top_p)
    options = np.float32(decoding.resolved_temperature), decoding.top_k and np.float32(decoding.top_k), top_p, keys_B2
    live: dict[int, Ids] = dict.fromkeys(range(len(readers)), ())
    given = [0] * len(readers)
    for step in range(1, decoding.max_new_tokens + 1):
        chosen_B = choose(decoder.logits_BV, *options, np.uint32(step))
        last = step == decoding.max_new_tokens
        if not last:  # the device works on the next step while the host reads this one
            decoder.append(chosen_B)
        tokens_B = on_host(chosen_B).tolist()
        for row in list(live):
            live[row] += (tokens_B[row],)
            if not (eager or last or readers[row].may_end(tokens_B[row])):
                continue
            text, ended = readers[row].read(live[row])
            if ended or last:
                del live[row]
                yield row, text[given[row] :]
            elif eager and (piece := readers[row].settled(text)[given[row] :]):
                given[row] += len(piece)
                yield row, piece
        if not live:
            return


@functools.partial(jax.jit, static_argnums=1)
def _likeliest(logits_BV: Array, count: int) -> tuple[Array, Array]:
    return jax.lax.top_k(jax.nn.log_softmax(logits_BV), min(count, logits_BV.shape[1]))  # type: ignore[return-value]


def _search(decoder: Decoder, readers: list[_Continuation], decoding: Decoding) -> list[str]:
    """A beam's score is its log-probability / length ** length_penalty. Its end token counts in both."""
    width, most, rows = decoding.beams, decoding.max_new_tokens, len(decoder.logits_BV)
    power = 1.0 if decoding.length_penalty is None else decoding.length_penalty
    decoder.select(np.repeat(np.arange(rows), width))
    beams: list[list[tuple[float, Ids]]] = [[(0.0, ())] for _ in readers]
    best = [(-np.inf, "")] * len(readers)
    for length in range(1, most + 1):
        values_BK, ids_BK = (on_host(x).tolist() for x in _likeliest(decoder.logits_BV, 2 * width))
        parents_B, tokens_B = np.zeros((2, rows * width), np.int32)
        for row, reader in enumerate(readers):
            options = [
                (total + value, (*ids, token), parent)
                for parent, (total, ids) in enumerate(beams[row], row * width)
                for value, token in zip(values_BK[parent], ids_BK[parent], strict=True)
            ]
            beams[row] = []
            for rank, (total, ids, parent) in enumerate(sorted(options, key=lambda option: -option[0])):
                text, ended = reader.read(ids)
                if not (ended or length == most):
                    place = row * width + len(beams[row])
                    parents_B[place], tokens_B[place] = parent, ids[-1]
                    beams[row].append((total, ids))
                elif rank < width:
                    best[row] = max(best[row], (total / length**power, text))
                if len(beams[row]) == width or length == most:
                    break
            # A total only falls, so this is the best that any beam can still score.
            if beams[row] and beams[row][0][0] / max(most**power, length**power) <= best[row][0]:
                beams[row] = []
        if not any(beams):
            break
        decoder.select(parents_B)
        decoder.append(tokens_B)
    return [text for _, text in best]
