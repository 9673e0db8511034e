"""Prompted benchmarks: their files, their prompts and their arithmetic."""

import gzip
import json
import math

import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert import prompting
from gptbert.baselines.translate import Translate
from gptbert.data.io.source import Source
from gptbert.metrics.generated import sentences_of
from gptbert.prompting.engine import Engine, _windows
from gptbert.prompting.perplexity import detokenised


@pytest.fixture(scope="module")
def model():
    return tiny.random_model("gpt", context=64)


@pytest.fixture
def answering(monkeypatch):
    """Stands in for a model that writes the given answers, and keeps its prompts."""

    def set_up(*answers):
        asked = []

        def generate(engine, prompts, decoding):
            asked.extend((engine.tokenizer.decode(ids), decoding) for ids in prompts)
            return list(answers)

        monkeypatch.setattr(Engine, "generate", generate)
        return asked

    return set_up


def run(model, task, data, **options):
    return gb.evaluate(gb.Evaluate(model=model, task=task, data=data, **options))


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(("length", "given"), [(2, 1), (8, 1), (9, 1), (10, 1), (30, 1), (30, 2)])
@pytest.mark.parametrize("stride", [1, 3, 8])
def test_windows_score_each_token_once_after_its_own_past(length, given, stride):
    windows = list(_windows(tuple(range(length)), given, 8, stride))
    assert [token for _, targets in windows for token in targets] == list(range(given, length))
    for context, targets in windows:
        assert context + targets == tuple(range(max(0, targets[-1] - 8), targets[-1] + 1))


@pytest.mark.parametrize("stride", [None, 7])
def test_a_uniform_model_scores_the_vocabulary_size(model, stride):
    uniform = gb.Model(model.config, tiny.random_params(model.config, scale=0), model.tokenizer)
    result = run(uniform, prompting.Perplexity(stride=stride), [{"text": "naïve dog " * 15}, {"text": "a b"}])
    assert result.details == {"tokens": 168, "words": 32, "bytes": 168} and f"stride {stride or 64}" in result.protocol
    wanted = {
        "perplexity": 259,
        "word_perplexity": 259 ** (168 / 32),
        "byte_perplexity": 259,
        "bits_per_byte": math.log2(259),
    }
    assert result.metrics == pytest.approx(wanted, rel=1e-4)


def test_words_are_counted_before_detokenising(model, tmp_path):
    (tmp_path / "wiki.raw").write_text(" \n = A = \n \n a co @-@ op ( new ) 's , yes . \n = = B = = \n = C = \n x \n")
    result = run(model, "wikitext", tmp_path / "wiki.raw")
    first, second = " = A =\n\na co-op (new)'s, yes.\n== B == ", " = C =\nx\n"
    assert result.count == 2 and result.details["words"] == (19 + 2) + (4 + 2) and "detokeniser" in result.protocol
    wanted = [each["log_probability"] for each in model.score([first, second])]
    assert [each["log_probability"] for each in result.records] == pytest.approx(wanted, abs=1e-3)
    rows = [{"text": line if line.strip() else ""} for line in (tmp_path / "wiki.raw").open()]
    assert run(model, "wikitext", rows).records == result.records
    text = " it is n't $ N , he 's <unk> \n N N \n"
    assert detokenised(text, prompting.Ptb().detokeniser()[1]) == " it isn't $1 , he's <unk>\n1 1\n"
    assert prompting.Ptb().words(text) == 9 + 2 + 2


def test_a_half_right_word_passes_only_the_last_token_variant(model):
    def likeliest(text):
        return tiny.log_probabilities(model, model.tokenizer.encode(text))[-1].argmax()

    passage = next(text for i in range(200) if 32 < likeliest(text := f"the {i} z") < 127)
    passage += chr(likeliest(passage))
    result = run(model, "lambada", [{"text": passage}])
    assert (result.metrics["accuracy"], result.metrics["last_token_accuracy"]) == (0, 1)
    word = model.score([passage[-3:]], passage[:-3])[0]["log_probability"]
    assert result.metrics["perplexity"] == pytest.approx(math.exp(-word), rel=1e-4)
    blank = run(model, "lambada", [{"text": "a b c"}, {"text": "d e f"}], shots=1)
    assert blank.records[0]["prompt"] == "d e ____. -> f\n\na b ____. ->" and "fill-the-blank" in blank.protocol


ROWS = [{"q": f"q{i}", "a": "x" * (1 + i % 3), "b": "long one", "label": i % 2} for i in range(12)]
OWN = {"template": "{q}:", "choices": ("{a}", "{b}")}


@pytest.mark.parametrize("rule", ["plain", "token", "character", "unconditional"])
def test_normalisations_by_hand(model, rule):
    def value(row, answer):
        total, alone = (
            each["log_probability"] for each in model.score([" " + answer] * 2, [row["q"] + ":", "Answer:"])
        )
        return {
            "plain": total,
            "token": total / (len(answer) + 1),
            "character": total / len(answer),
            "unconditional": total - alone,
        }[rule]

    wanted = [int(value(row, row["b"]) > value(row, row["a"])) for row in ROWS]
    result = run(model, prompting.Prompt(**OWN, normalization=rule), ROWS)
    right = np.equal(wanted, [row["label"] for row in ROWS])
    assert [each["prediction"] for each in result.records] == wanted and result.metrics["accuracy"] == right.mean()
    assert result.standard_errors["accuracy"] == pytest.approx(math.sqrt(right.mean() * (1 - right.mean()) / 11))


def test_shots_are_seeded_answered_rightly_and_never_the_item_itself(model, tmp_path):
    def prompts(**options):
        records = run(model, prompting.Prompt(**OWN), ROWS + ROWS[:2], shots=3, **options).records
        return [each["prompts"][0].split("\n\n") for each in records]

    usual, shared = prompts(), prompts(shared_shots=True)
    worked = {f"{row['q']}: {row['ab'[row['label']]]}" for row in ROWS}
    for *shown, asked in usual + shared:
        assert len(shown) == 3 and set(shown) <= worked and not any(each.startswith(asked) for each in shown)
    assert usual[:4] == prompts(limit=4, out=tmp_path / "all.jsonl") and usual != prompts(seed=1)
    assert len({each[0] for each in shared}) == 2 < len({each[0] for each in usual})
    assert json.loads((tmp_path / "all.jsonl").read_text().split("\n")[0])["prompts"] == ["\n\n".join(usual[0])]
    assert prompts(train=[ROWS[0] | {"q": "T"}] * 3)[5][0] == "T: x"


def test_shots_that_do_not_fit_are_dropped_and_reported(model):
    result = run(model, prompting.Prompt(**OWN), ROWS, shots=11)
    assert "12 item(s) lost examples" in result.protocol
    assert all(65 - 15 < len(each["prompts"][0] + " long one") <= 65 for each in result.records)
    with pytest.raises(gb.UsageError, match="only 11 other examples"):
        run(model, prompting.Prompt(**OWN), ROWS, shots=12)


def test_the_choice_benchmarks_prompts(tmp_path):
    def pairs(benchmark, data):
        (item,) = benchmark.items(Source.of(data))
        return item.pairs(), item.gold

    jsonl(tmp_path / "valid.jsonl", [{"goal": "Go", "sol1": "a ", "sol2": "b"}])
    (tmp_path / "valid-labels.lst").write_text("1\n")
    assert pairs(prompting.Piqa(), tmp_path) == ([("Question: Go\nAnswer:", " a "), ("Question: Go\nAnswer:", " b")], 1)
    options = [{"text": "ice", "label": "1"}, {"text": "fog", "label": "2"}]
    for layout in [
        {"question": {"stem": "Which?", "choices": options}, "answerKey": "2"},
        {"question": "Which?", "choices": {"text": ["ice", "fog"], "label": ["A", "B"]}, "answerKey": "B"},
        {"query": "Question: Which?\nAnswer:", "choices": ["ice", "fog"], "gold": 1},
    ]:
        assert pairs(prompting.Arc(), [layout]) == ([("Question: Which?\nAnswer:", a) for a in (" ice", " fog")], 1)
    social = {"context": "Al left.", "question": "Why?", "answerA": "x", "answerB": "y", "answerC": "z", "label": "1"}
    assert pairs(prompting.Siqa(), [social]) == ([("Q: Al left. Why?\nA:", a) for a in (" x", " y", " z")], 0)
    assert len(pairs(prompting.Siqa(), [social | {"answerD": "w", "label": "D"}])[0]) == 4
    schema = "<txt1>\nHe hit Al and </txt1><pron> his </pron><txt2> dog fled.\n</txt2>"
    answers = "<answers><answer>The man </answer><answer>Al</answer></answers><correctAnswer> B. </correctAnswer>"
    (tmp_path / "a.xml").write_text(f"<collection><schema><text>{schema}</text>{answers}</schema></collection>")
    wanted = [("He hit Al and the man's", " dog fled."), ("He hit Al and Al's", " dog fled.")]
    assert pairs(prompting.Winograd(), tmp_path / "a.xml") == (wanted, 1)
    race = [{"article": "T.", "questions": ["Why?"], "options": [["p", "q"]], "answers": ["A"]}]
    assert pairs(prompting.Race(), race)[0][1] == ("Article: T.\n\nQ: Why?\n\nA:", " q")
    assert pairs(prompting.StoryCloze(), [("A story.", ["End.", "Or not."], 0)])[0][0] == ("A story.", " End.")
    assert pairs(prompting.StoryCloze(), [("很", ["差", "好"], 1)])[0][1] == ("很", "好")
    assert pairs(prompting.Sst2(), [("dull .", 1)]) == ([("dull . very", " negative"), ("dull . very", " positive")], 1)


def test_cola_takes_its_threshold_from_the_training_set_and_never_from_the_scored_labels(model):
    texts = ["a b", "the dog", "Zq!", "river", "x y z", "it is"]
    means = [np.mean(each["log_probabilities"]) for each in model.score(texts)]
    rows = [(text, int(mean > sorted(means)[0])) for text, mean in zip(texts, means, strict=True)]
    assert run(model, "cola", rows, train=rows).metrics == {"matthews": 1, "accuracy": 1}
    assert run(model, "cola", rows).metrics["accuracy"] == pytest.approx(4 / 6)
    assert run(model, prompting.Cola(threshold=0), rows).metrics == {"matthews": 0, "accuracy": 1 / 6}


def test_translation_reads_aligned_files_and_scores_the_first_sentence(model, answering, tmp_path):
    with gzip.open(tmp_path / "test.fr.gz", "wt") as file:
        file.write("un\ndeux\n")
    (tmp_path / "test.en").write_text("It is one of them.\nthere are two of them\n")
    asked = answering(" It is one of them. More", " there are two of them = deux")
    result = run(model, prompting.Translation(languages=("French", "en"), max_new_tokens=8), tmp_path, shots=1)
    assert asked[0][0] == "deux = there are two of them\nun =" and result.metrics == {"bleu": pytest.approx(1)}
    run(
        model,
        prompting.Translation(form="instruction", max_new_tokens=8),
        [tmp_path / "test.en", tmp_path / "test.fr.gz"],
    )
    assert asked[2][0] == "translate English to French: It is one of them. ="
    both = [tmp_path / "test.en", tmp_path / "test.fr.gz"]
    result = run(model, prompting.Translation(max_new_tokens=8), both[::-1], train=both, shots=1)
    assert asked[4] == asked[0] and "French to English" in result.protocol
    with pytest.raises(gb.UsageError, match="from which to which"):
        run(model, "translation", tmp_path)
    (tmp_path / "test.en").write_text("one\n")
    with pytest.raises(gb.UsageError, match="1 lines and"):
        run(model, "translation", tmp_path)


@pytest.mark.parametrize(
    ("origin", "goal", "languages"),
    [
        ("europarl-v7.sv-en.sv", "europarl-v7.sv-en.en", ("sv", "en")),
        ("europarl-v7.sv-en.en", "europarl-v7.sv-en.sv", ("English", "Swedish")),
        ("test.sv", "test.da", ("SV", "da")),
        ("test.sv.txt", "test.en.txt", ("sv", "en")),
        ("ukr_Cyrl.devtest", "eng_Latn.devtest", ("ukr", "eng")),
        ("test.si_LK", "test.sl_SI", ("si", "sl")),
        ("test.src", "test.ref", ()),
        ("test.source", "test.target", ("sv", "da")),
        ("test.y", "test.x", None),
    ],
)
def test_the_direction_never_comes_from_the_alphabet(origin, goal, languages, file, tmp_path):
    files = [file(origin, "from\n"), file(goal, "to\n")]

    def read(data):
        (example,) = Translate(languages=languages or ()).read(Source.of(data))
        return (*example.texts, *example.label)

    assert read(files) == ("from", "to")
    if languages is None:
        with pytest.raises(gb.UsageError, match="from which to which"):
            read(tmp_path)
    else:
        assert read(tmp_path) == ("from", "to")
    if origin == "test.src":
        with pytest.raises(gb.UsageError, match="named as the source"):
            read(files[::-1])


@pytest.mark.parametrize(
    "sentences",
    [
        ["Am 3. Oktober feiert Deutschland die Einheit.", "Das ist alles."],
        ["Prof. Smith met Sen. Jones on Jan. 5 in the U.S. Senate.", "He is 25.", '"Why?" she asked.'],
        ["Он пришёл.", "Она ушла."],
        ["그는 왔다.", "그녀는 갔다."],
        ["वह आया।", "वह गई।"],
    ],
)
def test_an_answer_is_cut_only_where_a_sentence_ends(sentences):
    assert sentences_of(" ".join(sentences)) == sentences


@pytest.mark.parametrize("cell", ["['May 1972', '1972']", '["May 1972", "1972"]'])
def test_a_written_list_is_not_one_answer(cell, model):
    with pytest.raises(gb.UsageError, match="list written out as text"):
        run(model, "open-qa", [{"question": "when", "answer": cell}])


def test_a_long_article_loses_its_end_and_keeps_the_cue(model, answering, tmp_path):
    (tmp_path / "a.story").write_text("Start " + "x" * 99 + "\n\n@highlight\n\nDogs run\n\n@highlight\n\nCats sit")
    asked = answering(" A dog runs. Birds fly. So. Cats sit.")
    result = run(model, "summarization", tmp_path, seed=3)
    assert asked[0][0] == "Start " + "x" * 19 + "\nTL;DR:" and (asked[0][1].top_k, asked[0][1].seed) == (2, 3)
    assert result.records[0]["prompt"] == asked[0][0]
    assert result.metrics["rouge1"] == pytest.approx(2 * 2 / (6 + 4)) and "1 prompt(s) were cut" in result.protocol


def test_open_qa_and_a_template_of_ones_own(model, answering):
    rows = [{"question": "who", "answer": ["Al", "The Boss"]}, {"question": "when {x}?", "answer": "May 1972"}]
    asked = answering(" boss.", " 1972")
    assert run(model, "open-qa", rows).metrics == pytest.approx({"exact_match": 0.5, "f1": (1 + 2 / 3) / 2})
    run(model, prompting.OpenQa(form="instruction"), rows)
    own = run(model, prompting.Prompt(template=r"{{{Question}}}\n>", stop=(r"\t",)), rows)
    assert [prompt for prompt, _ in asked[1::2]] == [
        "Q: when {x}?\nA:",
        "question: when {x}? answer:",
        "{when {x}?}\n>",
    ]
    assert own.metrics["exact_match"] == 0.5 and asked[-1][1].stop == ("\t",)


def test_a_written_answer_is_the_models_greedy_one(model):
    records = run(model, prompting.Prompt(max_new_tokens=6), [("The dog", "x"), ("a", "y"), ("bc", "z")]).records
    assert [each["prediction"] for each in records] == [
        text.strip() for text in model.generate(["The dog", "a", "bc"], 6, 0, stop="\n")
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "perplexity", "shots": 1}, "leave shots out"),
        ({"task": prompting.Perplexity(stride=65)}, "skip text"),
        ({"task": "lambada", "train": [("a b",)]}, "shots is 0; set shots"),
        ({"task": "classify"}, "no head for classify"),
        ({"task": None}, "name a task"),
        ({"task": "lambda"}, "No task is named"),
        ({"task": "lambada", "out": "a.txt"}, ".jsonl"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(gb.UsageError, match=message):
        run(model, data=[{"text": "a b"}], **options)


@pytest.mark.parametrize(
    ("benchmark", "data", "count"),
    [
        (prompting.Lambada(), "lambada", 5153),
        (prompting.Piqa(), "piqa/valid.jsonl", 1838),
        (prompting.Arc(), "arc/challenge_test.jsonl", 1172),
        (prompting.Siqa(), "siqa", 1954),
        (prompting.Winograd(), "wsc", 273),
        (prompting.OpenQa(), "nq_open", 3610),
        (prompting.Translation(languages=("fr", "en")), "wmt14_fr_en", 3003),
        (prompting.Translation(languages=("en", "de")), "multi30k/train.*", 29_000),
    ],
)
def test_public_benchmarks_are_read_to_their_published_counts(benchmark, data, count, real_data):
    assert len(benchmark.items(Source.of(real_data / data))) == count


def test_the_remaining_benchmarks_score_their_prompts_as_the_model_does(model):
    race = [{"article": "T.", "questions": ["Why?"], "options": [["p", "q"]], "answers": ["A"]}]
    for task, data, prompt, choices in [
        ("race", race, "Article: T.\n\nQ: Why?\n\nA:", [" p", " q"]),
        ("storycloze", [("A story.", ["End.", "Or not."], 0)], "A story.", [" End.", " Or not."]),
        ("sst2", [("dull .", 1)], "dull . very", [" negative", " positive"]),
    ]:
        wanted = [each["log_probability"] for each in model.score(choices, prompt)]
        assert run(model, task, data).records[0]["log_probabilities"] == pytest.approx(wanted, abs=1e-4)
    lines = [{"text": " N a \n"}, {"text": ""}, {"text": " b \n"}]
    for task, text in {"ptb": " 1 a\n\nb\n", prompting.WikiText(form="joined"): " N a \n\n\n\n\n b \n"}.items():
        wanted = model.score([text])[0]["log_probability"]
        assert run(model, task, lines).records[0]["log_probability"] == pytest.approx(wanted, abs=1e-4)


def test_summaries_by_instruction_are_greedy_and_seq_len_bounds_the_prompt(model, answering):
    asked = answering(" A dog.")
    task = prompting.Summarization(form="instruction", max_new_tokens=8)
    for seq_len in (None, 31):
        run(model, task, [("Dogs run.", "A dog.")], seq_len=seq_len)
    assert [prompt for prompt, _ in asked] == ["summarize: Dogs run.\nsummary:", "summarize: Dog\nsummary:"]
    assert asked[0][1].resolved_temperature == 0


def test_documents_divide_the_text_and_beams_reach_the_search(model, answering, tmp_path):
    (tmp_path / "a.txt").write_text("a b\nc d\n\ne f\n")
    counts = [
        run(model, prompting.Perplexity(documents=unit), tmp_path / "a.txt").count for unit in ("paragraph", "line")
    ]
    assert counts == [2, 3]
    asked = answering(" x")
    run(model, prompting.OpenQa(beams=3, length_penalty=0.6), [{"question": "who", "answer": "x"}])
    assert (asked[0][1].beams, asked[0][1].length_penalty) == (3, 0.6)
