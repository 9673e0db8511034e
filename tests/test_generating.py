"""Generation, against whole forward passes and against models whose next token is known."""

import dataclasses
import itertools

import numpy as np
import own_code
import pytest
import tiny

import gptbert as gb
from gptbert.inference import decoder
from gptbert.inference.sampling import choose

PROMPTS = ["The dog", "a", "over the lazy river"]


@pytest.fixture(scope="module")
def model():
    return tiny.random_model("gpt", context=64)


def greedy(model, prompt, count):
    ids = model.tokenizer.encode(prompt)
    for _ in range(count):
        ids.append(int(tiny.log_probabilities(model, ids)[-1].argmax()))
    new = [*ids[-count:], model.tokenizer.specials["end"]]
    return model.tokenizer.decode(new[: new.index(new[-1])])


def chain(transitions):
    """A model whose next byte depends on the last alone: `{"a": {"b": 0.7, END: 0.3}}`."""
    tokenizer = gb.load_tokenizer("bytes")
    config = tiny.arch("gpt", vocab_size=len(tokenizer), layers=1, norm="rms", norm_eps=0.0, tied_output=False)
    params = tiny.random_params(config, scale=0)
    tokens, table = np.zeros((2, len(tokenizer), 16), np.float32)
    tokens[:, 15], table[:] = 1, -50 / 4
    for feature, (last, following) in enumerate(transitions.items()):
        tokens[ord(last)] = np.eye(16)[feature]  # the final norm makes this 4
        for token, share in following.items():
            table[ord(token), feature] = np.log(share) / 4
    return gb.Model(config, params | {"tokens": {"embedding": tokens}, "lm": {"table": table}}, tokenizer)


END = chr(256)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"positions": "rope", "window": 3},
        pytest.param({"block": own_code.Sandwich}, marks=pytest.mark.slow),
        {"block": own_code.Shifted},
        pytest.param({"backbone": own_code.RunningMean}, marks=pytest.mark.slow),
    ],
)
def test_a_ragged_batch_gives_what_whole_passes_give_each_prompt_alone(changes):
    model = tiny.random_model("gpt", context=64, **changes)
    assert model.generate(PROMPTS, 6, temperature=0) == [greedy(model, prompt, 6) for prompt in PROMPTS]


def test_a_shared_beginning_is_computed_once_and_changes_nothing(model, monkeypatch):
    prompts, begin, widths = ["x" * 40 + prompt[:9] for prompt in PROMPTS], decoder._begin, []
    monkeypatch.setattr(decoder, "_begin", lambda *inputs: widths.append(inputs[5].shape[1]) or begin(*inputs))
    assert model.generate(prompts, 6, temperature=0) == [greedy(model, prompt, 6) for prompt in prompts]
    assert widths == [32]


def test_samples_follow_the_seed_differ_between_copies_and_ignore_their_batch_mates(model):
    first, again, other = (model.generate(["The", "The", "a"], 8, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and first[0] != first[1]
    assert model.generate(["a", "quick", "The"], 8, seed=1)[::2] == [first[2], first[0]]


def test_new_prompts_seeds_and_temperatures_compile_nothing(model):
    with tiny.counting_compilations() as found:
        tiny.random_model("gpt", layers=1, mlp_width=7).generate(["a"], 2)
    assert found
    model.generate(PROMPTS, 6, temperature=0)
    with tiny.counting_compilations() as found:
        model.generate(["other", "prompts of", "other", "lengths"], 9, temperature=0.7, seed=5, stop="\n")
    assert not found


@pytest.mark.parametrize(
    ("heat", "top_k", "top_p", "expected"),
    [
        (1, None, 1, [0.4, 0.3, 0.2, 0.1]),
        (0.5, None, 1, [16, 9, 4, 1]),
        (1, 2, 1, [4, 3, 0, 0]),
        (1, 1, 1, [1, 0, 0, 0]),
        (1, 4, 0.75, [4, 3, 2, 0]),
        (1, 4, 0, [1, 0, 0, 0]),
        (0.5, 4, 0.75, [16, 9, 0, 0]),  # temperature comes before the nucleus
        (1, 3, 0.75, [4, 3, 0, 0]),  # and so does top-k
        (0, None, 1, [1, 0, 0, 0]),
    ],
)
def test_sampled_frequencies(heat, top_k, top_p, expected):
    order, keys = [2, 0, 3, 1], np.arange(8000, dtype=np.uint32).reshape(-1, 2)
    logits = np.tile(np.log(np.float32([0.4, 0.3, 0.2, 0.1]))[order], (4000, 1))
    found = (
        np.bincount(choose(logits, np.float32(heat), top_k, np.float32(top_p), keys, np.uint32(1)), minlength=4) / 4000
    )
    expected = np.divide(expected, sum(expected))[order]
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert ((found == 0) == (expected == 0)).all()


def test_the_filters_reach_the_sampler():
    model = chain({"a": {"a": 0.6, "b": 0.4}, "b": {"a": 0.6, "b": 0.4}})
    assert "b" in model.generate(["a"], 20)[0]
    assert model.generate(["a"], 20, top_k=1) == model.generate(["a"], 20, top_p=0.5) == ["a" * 20]


def test_spare_rows_of_the_vocabulary_are_never_sampled_and_take_no_probability():
    model = chain({"a": {"a": 1}})
    spare = {"tokens": {"embedding": np.pad(model.params["tokens"]["embedding"], ((0, 5), (0, 0)), constant_values=1)}}
    spare["lm"] = {"table": np.pad(model.params["lm"]["table"], ((0, 5), (0, 0)), constant_values=9)}
    model = gb.Model(dataclasses.replace(model.config, vocab_size=264), model.params | spare, model.tokenizer)
    assert model.generate(["a"], 4) == ["aaaa"] and model.score(["a"], "a")[0]["log_probability"] == pytest.approx(
        0, abs=1e-6
    )


LOOP = {
    "a": {"b": 1},
    "b": {"\xc3": 1},
    "\xc3": {"\xa9": 1},
    "\xa9": {"c": 1},
    "c": {"a": 1},
    "x": {"y": 1},
    "y": {END: 1},
}


@pytest.mark.parametrize("mode", [{"temperature": 0}, {}, {"beams": 2}])
def test_each_row_stops_at_its_own_end_token_or_stop_string(mode):
    assert chain(LOOP).generate(["a", "x", "c", "y"], 8, stop=["éca", "zz"], **mode) == ["b", "y", "ab", ""]
    assert chain(LOOP).generate(["a", "x", "c", "y"], 4, **mode) == ["béc", "y", "abé", ""]


def test_streamed_pieces_join_to_the_text_with_no_half_characters_and_no_part_of_a_stop_string():
    for stop, expected in {"zz": ["b", "é", "c", "a", "b"], "cab": ["b", "é"], "caz": ["b", "é", "cab"]}.items():
        pieces = []
        texts = chain(LOOP).generate(["a"], 6, stop=stop, on_text=lambda number, piece, to=pieces: to.append(piece))
        assert pieces == expected and texts == ["".join(pieces)]


@pytest.mark.parametrize("penalty", [0, 0.6, 1, 2])
def test_a_wide_beam_finds_what_exhaustive_search_does(penalty):
    for seed in range(4):
        shares = np.random.default_rng(seed).dirichlet(np.ones(4) * 2, 3)
        table = {last: dict(zip("abc" + END, row, strict=True)) for last, row in zip("abc", shares, strict=True)}
        endings = [
            "".join(path) + END * (size < 4) for size in range(5) for path in itertools.product("abc", repeat=size)
        ]

        def value(prompt, text, table=table):
            return sum(np.log(table[a][b]) for a, b in itertools.pairwise(prompt + text)) / len(text) ** penalty

        found = chain(table).generate(["a", "b"], 4, beams=108, length_penalty=penalty, batch_size=2)
        for prompt, text in zip("ab", found, strict=True):
            best = max(value(prompt, each) for each in endings)
            assert value(prompt, text + END * (len(text) < 4)) == pytest.approx(best, abs=1e-5)


@pytest.mark.slow
def test_beams_keep_their_own_caches(model):
    def two_steps(prompt):
        first = tiny.log_probabilities(model, ids := model.tokenizer.encode(prompt))[-1]
        beams = [(0.0, [])]
        for _ in range(4):
            rows = [(total, new, tiny.log_probabilities(model, ids + new)[-1]) for total, new in beams]
            beams = sorted(
                ((total + row[i], [*new, i]) for total, new, row in rows for i in range(len(first))), reverse=True
            )[:3]
        return model.tokenizer.decode(beams[0][1])

    assert model.generate(PROMPTS, 4, beams=3) == list(map(two_steps, PROMPTS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 62}, "over the context of 64"),
        ({"temperature": 0, "top_k": 3}, "no effect"),
        ({"beams": 2, "temperature": 0.5}, "does not sample"),
        ({"length_penalty": 1}, "needs beams"),
        ({"top_p": 1.5}, "at most 1"),
        ({"stop": ""}, "empty"),
    ],
)
def test_settings_that_cannot_act_are_refused(model, options, message):
    with pytest.raises(gb.UsageError, match=message):
        model.generate(["The"], **options)
