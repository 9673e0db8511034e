"""The command line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import texts
import tiny

import gptbert as gb
from gptbert.cli.main import main

SMALL = "--layers 1 --width 16 --heads 2 --seq-len 16 --batch-size 4"


@pytest.fixture
def call(capsys):
    def run(line, *more):
        capsys.readouterr()
        main([*line.split(), *more, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_version(capsys):
    main(["--version"])
    assert re.fullmatch(r"gptbert \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_importing_and_help_start_no_back_end():
    script = """if True:
        import sys, gptbert, gptbert.cli.main as cli
        cli.main(["--help"])
        assert "jax" not in sys.modules and "numpy" not in sys.modules
        for command in cli._COMMANDS:
            try:
                cli.main([command, "--help"])
            except SystemExit as stop:
                assert stop.code == 0
        [getattr(gptbert, name) for name in gptbert.__all__]
        gptbert.Pretrain(arch=gptbert.preset("bert-base"), data="anywhere")
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "fill-mask" in printed and "--sentence-task {nsp,sop,none}" in printed


def test_from_text_to_predictions(call, corpus, tmp_path):
    assert (
        call(f"tokenizer --data {corpus} --kind wordpiece --vocab-size 120 --out {tmp_path}/words")["vocabulary"] == 120
    )
    flags = f"--arch bert-tiny {SMALL} --data {corpus} --tokenizer {tmp_path}/words --masking word --sentence-task sop"
    assert call(f"prepare {flags}")["data"][0]["documents"] == 12
    result = call(f"pretrain {flags} --steps 3 --out {tmp_path}/base --no-bias --mesh data=1")
    assert (result["step"], result["resumed_from"], result["microbatches"], result["mesh"]["data"]) == (3, None, 1, 1)
    assert result["validation_loss"] == tiny.log(tmp_path / "base")[-1]["validation_loss"] and result["loss"] > 0
    assert not gb.load(tmp_path / "base").config.bias
    guesses = call(f"fill-mask --model {tmp_path}/base --top-k 2", "the [MASK] dog")["predictions"][0][0]
    assert len(guesses) == 2 and guesses[0]["probability"] >= guesses[1]["probability"] and guesses[0]["token"]
    train = texts.write_labelled(tmp_path / "train.tsv", 40)
    tuned = call(
        f"finetune --model {tmp_path}/base --task classify --train {train} --dev {train} --limit 9",
        f"--out={tmp_path}/tuned",
    )
    assert (tuned["count"], tuned["step"]) == (40, 3) and set(tuned["metrics"]) == {"accuracy", "f1", "matthews"}
    assert call(f"predict --model {tmp_path}/tuned", "a dog")["predictions"][0]["label"] in ("dog", "fox")
    call(f"export --model {tmp_path}/tuned --out {tmp_path}/exported")
    scored = call(f"evaluate --model {tmp_path}/exported --task classify --data {train} --out {tmp_path}/scored.jsonl")
    assert scored["metrics"] == tuned["metrics"] and scored["count"] == 40 and "40 examples" in scored["protocol"]
    saved = [json.loads(line)["prediction"] for line in (tmp_path / "scored.jsonl").read_text().splitlines()]
    assert call(f"predict --model {tmp_path}/exported --data {train}")["predictions"] == saved


def test_using_a_language_model(call, tmp_path, capsys):
    (model := tiny.random_model("gpt", context=64)).save(folder := tmp_path / "model")
    flags, expected = (
        f"--model {folder} --max-new-tokens 3 --temperature 0.7 --seed 4",
        model.generate(["a", "bc"], 3, 0.7, seed=4),
    )
    assert call(f"generate {flags} a bc")["texts"] == expected
    main(f"generate {flags} bc".split())
    assert capsys.readouterr().out == f"bc{expected[1]}\n"
    assert call(f"score --model {folder} --context a b")["scores"] == model.score(["b"], "a")
    (tmp_path / "texts.txt").write_text("a\nbc\n")
    vectors = call(f"embed --model {folder} --data {tmp_path}/texts.txt --layers 0 -1 --pooling last")["vectors"]
    assert vectors == model.embed(["a", "bc"], (0, -1), "last").vectors.tolist()
    dev = texts.write_labelled(tmp_path / "dev.tsv", 6)
    found = call(
        f"evaluate --model {folder} --task prompt --data {dev} --shots 1 --choices dog fox --template", "{sentence}:"
    )
    assert (
        found["count"] == 6
        and "1-shot" in found["protocol"]
        and found["standard_errors"].keys() == found["metrics"].keys()
    )


def test_inspect_shows_the_batch_that_the_step_trains_on(call, corpus, capsys):
    flags = f"inspect --arch bert-tiny {SMALL} --data {corpus} --tokenizer bytes --step 3 --seed 5"
    rows, dataset = call(flags)["rows"], tiny.dataset("bert", corpus, seed=5)
    batch = dataset.batch(2)
    for index, row in enumerate(rows):
        assert row["inputs"] == dataset.model.tokenizer.tokens(batch["tokens"][index, : batch["lengths"][index]])
        assert row["chosen"] == batch["chosen"][index, batch["scored"][index] > 0].tolist()
        assert "[MASK]" not in row["tokens"] and len(row["tokens"]) == len(row["inputs"])
    main(flags.split())
    assert len(rows) == 4 and capsys.readouterr().out.count("→[MASK]»") == batch["hidden"].sum()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "choose from demo"),
        ("pretrain --arch gpt-tiny --data DATA --out OUT --stpes 3", "did you mean --steps"),
        ("pretrain --arch gpt-tiny --data DATA --out OUT --masking word", "--masking: no effect with the causal"),
        ("pretrain --arch bert-tiny --data DATA --out OUT --unit-lengths 2", "ngram and span"),
        ("pretrain --arch bert-tiny --data DATA --out OUT --mask-mix 0.8 0.1", "three shares"),
        ("pretrain --arch gpt-tiny --model OUT --data DATA --out OUT", "either arch"),
        ("pretrain --model OUT --layers 3 --data DATA --out OUT", "--layers: only an --arch"),
        ("pretrain --arch gpt-tiny --data DATA", "Give out"),
        ("pretrain --arch gpt-tiny --data OUT/nothing --out OUT", "does not exist"),
        ("pretrain --arch gpt-tiny --data DATA --out s3://bucket/run", "neither on a disk nor on gs://"),
        ("pretrain --arch gpt-tiny --data DATA --out OUT --encoding klingon", "no encoding"),
        ("pretrain --arch gpt-tiny --data DATA --out OUT --steps many", "invalid int"),
        ("generate --model OUT hello", "does not exist"),
        ("generate --model OUT", "one or more texts"),
        (
            "evaluate --model OUT --task piqa --data DATA --stride 2",
            "--stride is not understood; see `gptbert evaluate --task piqa",
        ),
        ("finetune --arch gpt-tiny --train DATA --out OUT --overlap 2", "--overlap is not understood"),
        ("predict --model OUT --data DATA hello", "not both"),
    ],
)
def test_a_mistake_ends_with_status_2_and_one_message(line, message, corpus, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.replace("DATA", str(corpus)).replace("OUT", str(tmp_path / "run")).split())
    out, err = capsys.readouterr()
    assert stop.value.code == 2 and out == "" and message in err and err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("own_text", [False, True])
def test_the_demo(own_text, call, tmp_path):
    data = f"--data {texts.write_documents(tmp_path / 'text', 3, 400)}" if own_text else ""
    found = call(f"demo --effort 0.01 --out {tmp_path}/demo {data}")
    assert [tiny.log(tmp_path / f"demo/{family}")[-1]["step"] for family in ("gpt", "bert")] == [8, 13]
    assert found["labels"] == ["backward", "forward"] and len(found["filled"]) == 3
    corpus, dev = (
        list(map(json.loads, (tmp_path / f"demo/data/{name}.jsonl").read_text().splitlines()))
        for name in ("corpus", "dev")
    )
    pretrained_on = "\n".join(record["text"] for record in corpus)
    assert len(dev) == found["count"]
    assert not any(each["text"] in pretrained_on for each in dev if each["label"] == "forward")
    cells = gb.Table.read(tmp_path / "demo/does-pretraining-help").cells
    for family, row in found["accuracy"].items():
        for name, accuracy in row.items():
            arm = {"model": family.upper(), "start": name.replace("fresh", "not pretrained")}
            scores = [tiny.log(Path(cell.folder))[-1]["validation_accuracy"] for cell in cells if cell.arm == arm]
            assert found["accuracy_by_seed"][family][name] == scores and accuracy == pytest.approx(sum(scores) / 3)
    report = (tmp_path / "demo/report.html").read_text()
    assert report.index("not pretrained") < report.index("<img") and report.count('class="key"') == 2 + 4
