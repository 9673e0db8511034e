"""BLiMP and users' own minimal pairs, against one plain pass over each sentence."""

import gzip
import json
import math

import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert import prompting
from gptbert.cli.main import main

WORDS = ["a dog", "dogs", "it", "we", "she", "cats", "I"]
PAIRS = [(f"{word} ran.", f"{word} {verb}") for word in WORDS for verb in ("run.", "rn..", "nar!")]


@pytest.fixture(scope="module")
def model():
    return tiny.random_model("gpt")


def run(model, data, task="minimal-pairs", **options):
    return gb.evaluate(gb.Evaluate(model=model, task=task, data=data, **options))


def causal(model, text):
    ids = [model.tokenizer.special("end"), *model.tokenizer.encode(text)]
    return tiny.log_probabilities(model, ids)[np.arange(len(ids) - 1), ids[1:]].sum()


def masked(model, text):
    cls, end, mask = map(model.tokenizer.special, ("cls", "end", "mask"))
    ids = [cls, *model.tokenizer.encode(text), end]
    return sum(
        tiny.log_probabilities(model, [*ids[:at], mask, *ids[at + 1 :]])[at, ids[at]] for at in range(1, len(ids) - 1)
    )


@pytest.mark.parametrize(("family", "oracle"), [("gpt", causal), ("bert", masked)])
def test_each_sentence_has_the_score_of_a_plain_pass(family, oracle):
    model = tiny.random_model(family)
    found, expected = run(model, PAIRS), np.array([[oracle(model, text) for text in pair] for pair in PAIRS])
    np.testing.assert_allclose([each["log_probabilities"] for each in found.records], expected, atol=1e-3)
    assert found.metrics == {"accuracy": np.mean(expected[:, 0] > expected[:, 1])} and 0 < found.metrics["accuracy"] < 1
    assert ("pseudo" in found.protocol) == (family == "bert")


def write_blimp(folder, model, paradigms):
    """Each paradigm is a term, and whether the model gets each pair right."""
    ordered = [sorted(pair, key=lambda text: causal(model, text)) for pair in PAIRS]
    for name, (term, right) in paradigms.items():
        rows = [
            {"sentence_good": pair[is_right], "sentence_bad": pair[not is_right], "UID": name, "linguistics_term": term}
            for pair, is_right in zip(ordered, right, strict=False)
        ]
        (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))


def test_blimp_averages_over_paradigms_and_has_the_papers_phenomena(model, tmp_path):
    paradigms = {"a": ("s-selection", [1, 1]), "b": ("argument_structure", [1, 0, 0, 0]), "c": ("binding", [0, 0, 1])}
    write_blimp(tmp_path, model, paradigms)
    found = run(model, tmp_path, "blimp")
    by_hand = {"accuracy": (1 + 1 / 4 + 1 / 3) / 3, "accuracy/argument_structure": 5 / 8, "accuracy/binding": 1 / 3}
    assert found.metrics == pytest.approx(by_hand) and found.count == 9
    assert found.details["paradigms"] == pytest.approx({"a": 1, "b": 1 / 4, "c": 1 / 3})
    assert found.standard_errors["accuracy"] == pytest.approx(math.hypot(0, 1 / 4, 1 / 3) / 3)
    assert "3 paradigm(s), where BLiMP has 67" in found.protocol
    assert run(model, tmp_path / "c.jsonl.gz", "blimp").metrics["accuracy"] == pytest.approx(1 / 3)

    first, rest = run(model, tmp_path, "blimp", limit=1), run(model, tmp_path, prompting.Blimp(skip=1))
    assert first.details["paradigms"] == {"a": 1, "b": 1, "c": 0} and "pairs 1 to 1 of each" in first.protocol
    assert rest.details["paradigms"] == {"a": 1, "b": 0, "c": 0.5} and rest.count == 6
    with pytest.raises(gb.UsageError, match="skip is 2, but a has only 2"):
        run(model, tmp_path, prompting.Blimp(skip=2))


def test_a_tie_is_not_a_win(model):
    uniform = gb.Model(model.config, tiny.random_params(model.config, scale=0), model.tokenizer)
    found = run(uniform, [("it ran.", "it run."), ("we ran.", "we ran.")])
    assert found.metrics["accuracy"] == 0 and "2 tie(s) count as wrong" in found.protocol


@pytest.mark.parametrize(
    ("name", "heading", "line", "options"),
    [
        ("pairs.tsv", "good\tbad\n", "{}\t{}\n", {}),
        ("pairs.csv", "\ufeffMy pairs\r\n\r\nUngrammatical;Grammatical\r\n", "{1} ; {0}\r\n;\r\n", {}),
        ("pairs.csv", "wrong,right\n", "{1},{0}\n", {"text": ("right", "wrong")}),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_result(name, heading, line, options, model, tmp_path):
    (tmp_path / name).write_bytes((heading + "".join(line.format(*pair) for pair in PAIRS)).encode())
    assert run(model, tmp_path / name, **options).records == run(model, PAIRS).records


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([("it ran.", " ")], {}, "Item 0 of the list has an empty sentence"),
        ([*PAIRS[:2], ("it ran.", "x" * 33)], {}, "Item 2 of the list has a sentence of 33 tokens; give 1 to 32"),
        ([{"good": "a", "bad": "b", "paradigm": "p"}, {"good": "c", "bad": "d"}], {}, "Item 1 .* has no paradigm"),
        ([{"one": "a", "other": "b"}], {}, "no column 'sentence_good'"),
        (PAIRS, {"task": "blimp"}, "use the task minimal-pairs"),
        (PAIRS, {"shots": 1}, "leave shots out"),
        (PAIRS, {"text": "good"}, "must name two columns"),
    ],
)
def test_mistakes_are_named(data, options, message, model):
    with pytest.raises(gb.UsageError, match=message):
        run(model, data, **options)


def test_a_model_that_gives_sentences_no_probability_is_refused():
    with pytest.raises(gb.UsageError, match="not trained on masks"):
        run(tiny.random_model("cove"), PAIRS)
    with pytest.raises(gb.UsageError, match="not trained on masks"):
        tiny.random_model("cove").score("it ran.")


def test_a_curve_has_the_score_of_each_checkpoint(corpus, tmp_path, capsys):
    result = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "run", keep_steps=(0, 3), keep_last=1))
    settings = gb.Evaluate(model=result.out, task="perplexity", data=[{"text": "The dog ran."}])
    table = gb.evaluate_checkpoints(settings)
    assert [cell.arm["step"] for cell in table.cells] == ["0", "3", "6"]
    for step in (0, 3, 6):
        alone = run(gb.load(result.out, step=step), settings.data, "perplexity").metrics["perplexity"]
        assert table.values(step, "perplexity") == {0: alone} and table.values(step, "tokens") == {0: step * 4 * 16}
    assert table.values(6, "flops") == {0: result.flops}
    with pytest.raises(gb.UsageError, match=r"choose among the checkpoints \[0, 3, 6\]"):
        gb.evaluate_checkpoints(settings, [2])

    (tmp_path / "pairs.tsv").write_text("sentence_good\tsentence_bad\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS))
    command = f"evaluate --model {result.out} --task minimal-pairs --data {tmp_path}/pairs.tsv --json --curve".split()
    capsys.readouterr()
    main([*command, f"{tmp_path}/curve.svg"])
    expected = {str(step): run(gb.load(result.out, step=step), PAIRS).metrics for step in (0, 3, 6)}
    assert json.loads(capsys.readouterr().out)["checkpoints"] == expected
    assert b"<svg" in (tmp_path / "curve.svg").read_bytes()


@pytest.mark.slow
def test_all_of_blimp_is_read(real_data):
    found = run(tiny.random_model("gpt", context=128), real_data / "blimp", "blimp", limit=1)
    assert found.count == len(found.details["paradigms"]) == 67 and len(found.metrics) == 1 + 12
