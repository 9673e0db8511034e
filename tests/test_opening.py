"""--step and --code, and the model card of a run. They share one fine-tuned run with a user's own task."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import markdown_it
import numpy as np
import pytest
import tiny
from huggingface_hub import ModelCard

import gptbert as gb
from gptbert import saved
from gptbert.cli import user_code
from gptbert.cli.main import main
from gptbert.hub.card import model_card
from gptbert.hub.run_records import Scores, read_run
from gptbert.recipes import finetuning
from gptbert.train.settings import given_settings

STORED = Path(__file__).with_name("stored")
LABELS = ("<img src=x> | *a* `b`", "no: [c](d)\n---\n# e")
CODE = """
import dataclasses, pathlib
import gptbert as gb

pathlib.Path(__file__).with_suffix(".imported").touch()
print("This must not get into the command's JSON.")

@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(gb.Classify):
    factor: float

    def terms(self, logits, batch):
        return super().terms(self.factor * logits, batch)

if __name__ == "__main__":
    raise SystemExit("The experiment ran.")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jane doe")
    (folder / "mine.py").write_text(CODE)
    for name, count in {"train": 4, "dev": 3, "test": 5}.items():
        records = [{"text": f"{name} {index}", "label": LABELS[index % 2]} for index in range(count)]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    tiny.random_model("bert", layers=1, pooler=True).save(folder / "base")
    data = {name: str(folder / f"{name}.jsonl") for name in ("train", "dev", "test")}
    task = runpy.run_path(str(folder / "mine.py"))["Scaled"](factor=3.0)
    options = {"seq_len": 16, "batch_size": 4, "epochs": 2, "lr": 0.0123, "keep_steps": (1,)}
    return gb.finetune(gb.Finetune(model=folder / "base", task=task, out=folder / "run", **data, **options))


@pytest.fixture
def call(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained.out.parent)

    def run(line, *more):
        capsys.readouterr()
        main([*line.split(), *map(str, more), "--json"])
        out, err = capsys.readouterr()
        assert "has changed" not in err
        return json.loads(out)

    return run


def test_a_checkpoint_opens_with_the_users_task(trained, call, tmp_path):
    early = gb.load(trained.out, step=1, task=trained.model.task)
    found = call("predict --model run --step 1 --code mine.py a")["predictions"]
    assert found == early.predict(["a"]) != call("predict --model run --code mine.py a")["predictions"]
    call("evaluate --model run --step 1 --code mine.py --data dev.jsonl --out", tmp_path / "scored.jsonl")
    scored = json.loads((tmp_path / "scored.jsonl").read_text().splitlines()[0])["prediction"]
    assert scored["probabilities"] == pytest.approx(early.predict(["dev 0"])[0]["probabilities"], abs=1e-6)
    assert call("inspect --model run --model-step 1 --step 2 --train train.jsonl")["step"] == 2


def test_training_is_given_the_checkpoint(trained, call, monkeypatch):
    given = []
    monkeypatch.setattr(finetuning, "finetune", lambda settings: given.append(settings) or trained)
    call("finetune --model run/ --step 1 --train train.jsonl")
    tiny.assert_trees_equal(given[0].model.params, gb.load(trained.out, step=1).params)
    assert given_settings(given[0])["model"] == "run (step 1)"


@pytest.mark.slow
def test_training_starts_from_the_checkpoint_and_records_it(trained, call, tmp_path):
    line = "finetune --model run --step 1 --code mine.py --train train.jsonl --seq-len 16 --batch-size 4 --lr 0"
    call(f"{line} --epochs 1 --out", tmp_path)
    tiny.assert_trees_equal(gb.load(tmp_path).params["backbone"], gb.load(trained.out, step=1).params["backbone"])
    assert read_run(tmp_path).settings["model"] == "run (step 1)"


def test_an_unfinished_run_opens_with_the_users_block(call):
    import stored_code

    run = STORED / "own-code-2/run"
    found = call("embed a --step 2 --code", stored_code.__file__, "--model", run)["vectors"]
    np.testing.assert_array_equal(found, gb.load(run, step=2, block=stored_code.Scaled).embed(["a"]).vectors)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict --model run a", "--code FILE"),
        ("embed --model BLOCK --step 2 a", "block Scaled; pass it: gptbert.load(..., block=...), or on the command"),
        ("embed --model run --step 7 a", "[1, 2], with step= in Python or --step N"),
        ("embed --model base --step 1 a", "not a run's folder"),
        ("embed --model base --code mine.py a", "leave --code out"),
        ("embed --model run --code dev.jsonl a", "not a Python file"),
        ("embed --model run --code empty.py a", "task Scaled, but"),
        ("embed --model run --code broken.py a", "failed at line 2 (ZeroDivisionError"),
        ("pretrain --model run --step 1 --data train.jsonl", "give --steps"),
        ("pretrain --model run --step 7 --tokens 99 --data train.jsonl", "[1, 2], with step="),
        ("finetune --arch bert-tiny --step 1 --train train.jsonl", "give --model RUN"),
    ],
)
def test_a_mistake_names_the_flag_and_imports_nothing_else(line, message, call, capsys):
    Path("mine.imported").unlink(missing_ok=True)
    Path("empty.py").touch()
    Path("broken.py").write_text("\n1 / 0")
    with pytest.raises(SystemExit) as stop:
        call("", *[STORED / "own-code-2/run" if word == "BLOCK" else word for word in line.split()])
    assert stop.value.code == 2 and message in capsys.readouterr().err and not Path("mine.imported").exists()


def test_a_value_that_is_not_stored_comes_from_an_instance_in_the_file(tmp_path):
    classes = """if True:
        import dataclasses, gptbert as gb
        def one(x): return x
        def other(x): return -x
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Task(gb.Causal):
            rule: object
            weight: float = 1.0
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Own(gb.Config):
            rule: object = one
    """
    (tmp_path / "a.py").write_text(classes + "    x, y, z = Task(rule=one), Task(rule=other), Own(rule=other)")
    (tmp_path / "b.py").write_text(classes)
    with user_code.imported(str(tmp_path / "a.py")) as module:
        task = saved.UserCode("Task", saved.describe(module.Task(rule=module.other, weight=2.0)))
        config = saved.UserCode("Own", {"rule": saved.describe(module.other)})
        found = user_code.load_arguments(module, {"task": task, "config": config})
        assert found == {"task": module.Task(rule=module.other, weight=2.0), "config": module.z}
    with user_code.imported(str(tmp_path / "b.py")) as module:
        for role, wanted in {"task": task, "config": config}.items():
            with pytest.raises(gb.UsageError, match=f"top level of .*b.py, as in `{role} = "):
                user_code.load_arguments(module, {role: wanted})


def rendered(card):
    """The text of each code span and the kinds of markup, as a Markdown parser finds them."""
    blocks = markdown_it.MarkdownIt("commonmark").enable("table").parse(card.text)
    tokens = [*blocks, *(child for block in blocks for child in block.children or ())]
    return [each.content for each in tokens if each.type == "code_inline"], {each.type for each in tokens}


def test_the_card_has_the_recipe_the_data_and_each_score_with_its_protocol(trained, call, tmp_path):
    call("export --code mine.py --model", trained.out, "--out", tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    results = {"test_" * (each.dataset_split == "test") + each.metric_type: each for each in card.data.eval_results}
    assert {name: each.metric_value for name, each in results.items()} == trained.metrics
    assert "3 examples of dev.jsonl" in results["accuracy"].metric_args["protocol"]
    assert "5 examples of test.jsonl" in results["test_accuracy"].metric_args["protocol"]
    assert card.data.pipeline_tag == "text-classification" and card.data.base_model is None
    spans, kinds = rendered(card)
    assert {"0.0123", "base", "train.jsonl", results["test_f1"].metric_args["protocol"]} <= set(spans)
    assert json.dumps(LABELS) in spans and any("Scaled(" in each and "factor=3.0" in each for each in spans)
    assert not kinds & {"html_inline", "html_block", "link_open", "em_open", "hr"}
    assert f"{trained.metrics['test_accuracy']:.4f}" in card.text
    assert "jane" not in card.content and "doe0" not in card.content


@pytest.mark.parametrize(
    ("flags", "remark"),
    [("--code mine.py --step 1", "no final scores for the weights of step 1"), ("--no-head", "head was left out")],
)
def test_the_card_shows_no_score_of_other_weights(flags, remark, call, tmp_path):
    call(f"export --model run {flags} --out", tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert not card.data.eval_results and remark in card.text and "Protocol" not in card.text and "0.0123" in card.text


def test_a_run_describes_only_its_own_final_model(trained, tmp_path, capsys):
    trained.model.export(tmp_path, head=False, run=trained.out)
    assert "0.0123" in ModelCard.load(tmp_path / "README.md").text and "run=" not in capsys.readouterr().err
    trained.model.export(tmp_path / "bare", head=False)
    assert "run=result.out" in capsys.readouterr().err
    relabelled = dataclasses.replace(trained.model, task=dataclasses.replace(trained.model.task, labels=("a", "b")))
    for other in (gb.load(trained.out, step=1), relabelled):
        with pytest.raises(gb.UsageError, match="not the final model"):
            saved.run_that_trained(other, trained.out)


def test_the_card_of_an_unusual_run(trained, tmp_path):
    folder = shutil.copytree(trained.out, tmp_path / "run")
    test, record = (json.loads((folder / name).read_text()) for name in ("test.json", "run.json"))
    dev = record["attempts"][-1]["settings"]["dev"]
    test["protocol"] = f"5 examples of /home/john q/late.tsv + gs://private/b.tsv, 0 cut. Also 3 examples of {dev}, 0"
    test["metrics"] |= {"test_f1": None, "test_f1//home/john/c.tsv": 0.5}
    record["configuration"]["schedule"] = {"code": "my_schedule", "source": "0"}
    record["attempts"][-1]["settings"]["model"] = "org/name"
    for name, content in {"test.json": test, "run.json": record}.items():
        (folder / name).write_text(json.dumps(content))

    def card():
        return ModelCard(model_card(trained.model, "BertModel", "float16", read_run(folder / "model")).decode())

    text = card().text
    assert "of late.tsv + b.tsv, 0 cut" in text and "dev.jsonl is not held out" in text and "not defined" in text
    assert "my_schedule" in text and "0.0123" not in text and "rounded to float16" in text
    assert card().data.base_model is None and "`f1/c.tsv`" in text
    for spelling, base in {"org/name@refs/pr/1": "org/name", "Model(trained further)": None}.items():
        record["configuration"]["source"] = ["org/name", "abc123", spelling]
        (folder / "run.json").write_text(json.dumps(record))
        assert card().data.base_model == base and ("from `org/name@abc123`" in card().text) == bool(base)


@pytest.mark.parametrize("private", ["firms/zeta", "/srv/zeta, inc; b/x", "zeta/*", "gs://zeta/a,b", "../zeta"])
def test_the_card_names_files_and_no_folders(private, trained, tmp_path):
    folder = shutil.copytree(trained.out, tmp_path / "run")
    for name in ("run.json", "result.json", "test.json"):
        (folder / name).write_text((folder / name).read_text().replace(str(trained.out.parent), private))
    record = read_run(folder)
    del record.settings["test"]  # as if it was added to the finished run
    record.settings["weights"] = {record.settings["train"]: 2}
    record.configuration["task"] |= {"word_list": f"{private}/words.txt", "template": "{a}/{b}.txt"}
    record.configuration["task"]["word_lists"] = [f"{private}/more.txt"]
    record.settings["validation"] = {"zeta/named.txt": "/srv/zeta/named.txt"}  # as a branch in another folder has it
    record.scores.append(Scores("validation", {"loss/zeta/named.txt": 1}, {}, "3 item(s) of zeta/asked.jsonl; plain"))
    card = model_card(trained.model, "BertModel", "float32", record).decode()
    assert "zeta" not in card and "3 examples of dev.jsonl" in card and "5 examples of test.jsonl" in card
    assert all(each in card for each in ("`train.jsonl`", "`base`", "'words.txt'", "{a}/{b}.txt", "['more.txt']"))
    assert "`named.txt`" in card and "`loss/named.txt`" in card


def test_the_card_keeps_labels_and_public_names_and_tells_files_apart(trained):
    record, labels = read_run(trained.out), ("/person/artist", "Home / Garden")
    record.settings["train"] = ["wiki/a.txt", "books/a.txt", "hf://datasets/org/name/*.parquet"]
    record.scores[:] = [Scores("test", {"loss/books/a.txt": 1}, {}, f"f1 is that of class {labels[0]}; /zeta/b")]
    model = dataclasses.replace(trained.model, task=dataclasses.replace(trained.model.task, labels=labels))
    card = model_card(model, "BertModel", "float32", record).decode()
    assert json.dumps(labels) in card and f"`f1 is that of class {labels[0]}; b`" in card
    assert "`a.txt`, `a.txt (2)`, `hf://datasets/org/name/*.parquet`" in card and "`loss/a.txt (2)`" in card


def test_edited_code_is_refused_unless_it_is_allowed(trained, tmp_path, capsys):
    (edited := tmp_path / "mine.py").write_text(CODE.replace("self.factor * logits", "self.factor - logits"))
    words = ["predict", "--model", str(trained.out), "--code", str(edited), "a"]
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert "--allow-changed-code" in capsys.readouterr().err
    main([*words, "--allow-changed-code", "--json"])
    assert "probabilities" in capsys.readouterr().out


def test_a_users_readme_is_never_replaced(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(gb.UsageError, match="not empty"):
        tiny.random_model("gpt").export(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("README.md", "mine")]
