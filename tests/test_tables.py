"""Tables and reports: their arithmetic, and that users' text stays text."""

import base64
import csv
import dataclasses
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import tiny
from markdown_it import MarkdownIt
from scipy import stats

import gptbert as gb
from gptbert.cli.main import main
from gptbert.runs.cell import Seen
from gptbert.study.cells import Cell
from gptbert.study.outcomes import scores_of

NASTY = ["=1+1", "<script>a</script>", "a|b *c* _d_ `e` [f](g)", "$x^2$ \\end{table} 5% & #", "two\nlines\x1b[2J"]


def table_of(scores, axes=("arm",)):
    """None is a failed cell."""
    cells = [
        Cell(arm=dict(zip(axes, arm.split(";"), strict=True)), seed=seed, **outcome)
        for arm, values in scores.items()
        for seed, value in enumerate(values)
        for outcome in [{"state": "failed"} if value is None else {"state": "done", "metrics": {"f1": value}}]
    ]
    return gb.Table(cells=tuple(cells))


def texts_of(table):
    return table._sheet().lines()


def test_centre_spread_and_seeds_by_hand():
    table = table_of({"a": [1, 2, 6], "b": [3, None, 5], "c": [None] * 3}).show(digits=1)
    assert [line[1] for line in texts_of(table)[1:]] == [
        "3.0 ± 2.6 (1.0, 2.0, 6.0)",
        "4.0 ± 1.4 (3.0, failed, 5.0)",
        "failed",
    ]
    brief = table.show(statistic="median", each_seed=False, title="T")
    assert [line[1] for line in texts_of(brief)[1:3]] == ["2.0 ± 2.6", "4.0 ± 1.4 (2 of 3)"]
    assert str(brief).startswith("T\narm  f1") and "Median ± standard deviation over seeds 0, 1, 2." in str(brief)
    assert table.csv().splitlines()[2] == f"b,f1,4.0,{2**0.5},0,3,failed,5"


def test_a_difference_and_a_plot_say_when_a_result_was_not_checked(tmp_path):
    sound = table_of({"1": [1, 2], "2": [3, 5]})
    stale = gb.Table(cells=(*sound.cells[:3], dataclasses.replace(sound.cells[3], checked=False)))
    for table in (sound, stale):
        table.save(tmp_path / "arms.svg")
        table.plot(tmp_path / "curve.svg", x="arm", y="f1")
        texts = [str(table.difference("1", "2", "f1")), *(each.read_text() for each in tmp_path.iterdir())]
        assert ["did not check" in text for text in texts] == [table is stale] * 3


def test_a_number_of_a_sound_run_is_not_marked_for_a_discarded_one():
    seen = [Seen({"accuracy": 0.8}, {}), Seen({"accuracy": 0.2}, {"collapsed": True})]
    assert scores_of({"best": 0.8, "mean": 0.5}, seen)["collapsed"] == ["mean"]


def test_the_best_is_not_chosen_by_a_metric_that_a_task_lacks():
    cells = table_of({"x;1": [0.1], "x;2": [0.2], "y;1": [0.3], "y;2": [0.4]}, ("task", "lr")).cells
    other = [dataclasses.replace(cell, metrics={"spearman": cell.metrics["f1"]}) for cell in cells[2:]]
    with pytest.raises(gb.UsageError, match="y has no f1"):
        gb.Table(cells=(*cells[:2], *other)).best("lr", on="max:f1")


def test_the_baseline_is_rounded_except_in_csv():
    cell = dataclasses.replace(table_of({"a": [1]}).cells[0], baselines={"f1": 0.683824})
    table = gb.Table(cells=(cell,)).show(baseline=True, digits=2)
    assert texts_of(table)[-1] == ["trivial baseline", "0.68"] and "0.683824" in table.csv()


def test_a_difference_says_when_a_run_collapsed():
    table = table_of({"a": [1, 2], "b": [3, 5]})
    marked = dataclasses.replace(table, cells=(*table.cells[:3], dataclasses.replace(table.cells[3], collapsed=["f1"])))
    assert ["single class" in str(each.difference("a", "b", "f1")) for each in (table, marked)] == [False, True]


@pytest.mark.parametrize("confidence", [0.95, 0.5])
def test_the_interval_is_scipys_paired_one_over_the_seeds_that_both_have(confidence):
    table = table_of({"a": [0.8, 0.7, 0.9, 0.1], "b": [0.7, 0.68, 0.75, None], "c": [1, None, None, None]})
    found, wanted = (
        table.difference("a", {"arm": "b"}, "f1", confidence),
        stats.ttest_rel([0.8, 0.7, 0.9], [0.7, 0.68, 0.75]),
    )
    assert found[:3] == pytest.approx((0.09, *wanted.confidence_interval(confidence))) and found.seeds == 3
    for other, metric, message in [("c", "f1", "share 1 finished"), ("d", "f1", "No arm is")]:
        with pytest.raises(gb.UsageError, match=message):
            table.difference("a", other, metric)


def test_a_rate_is_chosen_for_each_task_by_the_mean_on_dev_and_not_by_a_lucky_seed():
    scores = {
        "x;1": [0.9, 0.1],
        "x;2": [0.6, 0.6],
        "x;3": [0.99, None],
        "y;1": [0.7, 0.7],
        "y;2": [0.2, 0.4],
        "y;3": [float("nan"), 1],
    }
    table = table_of(scores, ("task", "lr")).show(digits=1, each_seed=False)
    best = table.best("lr", on="max:f1").show(across="task").beside({"theirs": {"y": 0.75, "z": 0.5}})
    assert texts_of(best) == [
        ["", "x", "y", "z"],
        ["gptbert", "0.6 ± 0.0", "0.7 ± 0.0", "not run"],
        ["theirs", "", "0.75", "0.5"],
    ]
    assert "2 for x; 1 for y" in best.notes[0] and "1 for x; 2 for y" in table.best("lr", on="min:f1").notes[0]
    with pytest.raises(gb.UsageError, match="choose on a dev set"):
        table.best("lr", on="max:f1/test.tsv")
    with pytest.raises(gb.UsageError, match="choose from f1"):
        table.best("lr", on="max:F1")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_labels_stay_text_in_every_format(tmp_path):
    table = table_of(dict.fromkeys(NASTY, (-1, 2))).noting("# 1. <b>").show(title="50% *")
    page = Page(MarkdownIt("commonmark").enable("table").render(table.markdown()))
    assert page.tags == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"} and set(NASTY[:4]) < set(
        page.texts
    )
    rows = list(csv.reader(io.StringIO(table.csv())))
    assert [row[0] for row in rows[1:]] == ["'=1+1", *NASTY[1:]] and rows[1][-2] == "-1"
    assert r"\$x\textasciicircum{}2\$ \textbackslash{}end\{table\} 5\% \& \# & 0.500 $\pm$" in table.latex()
    assert table.latex().count(r"\end{table}") == 1 and "\x1b" not in str(table)
    for ending in ("md", "tex", "csv", "svg"):
        table.save(tmp_path / f"t.{ending}")
    assert (tmp_path / "t.tex").read_text() == table.latex()
    assert set(NASTY[:4]) < set(ElementTree.parse(tmp_path / "t.svg").getroot().itertext())


def test_a_flag_keeps_its_hyphens_in_latex():
    assert "-{}-no-scan &" in table_of({"--no-scan": [1]}).latex()


def test_a_plot_marks_a_collapsed_run(tmp_path):
    sound, other = (table := table_of({"a": [1], "b": [2]})).cells
    table.save(tmp_path / "sound.svg")
    gb.Table(cells=(sound, dataclasses.replace(other, collapsed=["f1"]))).save(tmp_path / "collapsed.svg")
    assert "single class" in (tmp_path / "collapsed.svg").read_text()
    assert "single class" not in (tmp_path / "sound.svg").read_text()


def test_a_plots_bars_are_the_spread_of_the_seeds_or_else_the_interval(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.axes.Axes.errorbar", lambda self, x, y, halves, **style: drawn.append(halves))
    table_of({"a": [1, 3], "b": [2, 2]}).save(tmp_path / "seeds.svg")
    (cell,) = table_of({"a": [1]}).cells
    gb.Table(cells=(dataclasses.replace(cell, standard_errors={"f1": 0.5}),)).save(tmp_path / "one.svg")
    assert drawn == [pytest.approx([2**0.5, 0]), pytest.approx([0.98])]
    assert "over seeds" in (tmp_path / "seeds.svg").read_text() and "95%" in (tmp_path / "one.svg").read_text()


def test_a_report_holds_the_table_the_curves_and_only_the_settings_that_differ(corpus, tmp_path):
    def trial(rate, seed, out):
        return gb.pretrain(tiny.settings("gpt", corpus, out, lr=rate, seed=seed))

    table = gb.sweep(trial, {"rate": {NASTY[1]: 0.01, "slow": 0.001, "wrong": -1}}, seeds=1, out=tmp_path / "all/s")
    trial(0.01, 5, tmp_path / "all/lone")
    main(["report", str(tmp_path / "all"), "--out", str(tmp_path / "r.html")])
    page = Page((tmp_path / "r.html").read_text())
    assert "script" not in page.tags and {NASTY[1], "rate slow, seed 0", "lone", "lr", "seed"} < set(page.texts)
    assert "batch_size" not in page.texts and f"{table.cells[1].metrics['loss']:.4f}" in page.texts
    assert any("wrong, seed 0 failed. UsageError at line" in text for text in page.texts)
    pictures = [
        base64.b64decode(each.removeprefix("data:image/svg+xml;base64,"), validate=True) for each in page.sources
    ]
    assert b">loss<" in pictures[0] and len(set(re.findall(rb"stroke: (#1f77b4|#ff7f0e|#2ca02c)", pictures[0]))) == 3
    with pytest.raises(gb.UsageError, match="holds no run and no sweep"):
        gb.report(corpus, tmp_path / "r.html")


def scored(sizes):
    """For each arm, an evaluation of a constant classifier on so many yes and no labels."""

    def trial(arm, seed, out):
        yes, no = sizes[arm]
        task = gb.Classify(labels=("no", "yes"), positive="yes")
        examples = [gb.Example(("text",), label, "") for label in ["yes"] * yes + ["no"] * no]
        scores = task.score([{"label": "no"}] * (yes + no), examples)
        return {"mrpc": gb.Evaluation(**vars(scores), count=yes + no, records=[])}

    return trial


def test_the_trivial_baseline_and_the_interval_over_examples_by_hand(tmp_path):
    table = gb.sweep(scored({"a": (75, 25)}), {"arm": ["a"]}, seeds=2, out=tmp_path / "one")
    shown = gb.Table.read(tmp_path / "one").show(baseline=True, intervals=True, each_seed=False)
    half = 1.96 * (0.25 * 0.75 / 99) ** 0.5
    assert texts_of(shown)[1][1] == f"0.250 ± 0.000† [{0.25 - half:.3f}, {0.25 + half:.3f}]"
    assert texts_of(shown)[2] == ["trivial baseline", "0.75", f"{2 * 0.75 / 1.75:.3f}", "0"]
    assert "where the result gives a standard error" in str(shown) and "[" not in str(table)
    row = next(csv.DictReader(io.StringIO(shown.csv())))
    assert (float(row["low"]), float(row["high"])) == pytest.approx((0.25 - half, 0.25 + half))

    mixed = gb.sweep(scored({"a": (75, 25), "b": (6, 4)}), {"arm": ["a", "b"]}, seeds=1, out=tmp_path / "two")
    assert texts_of(mixed.show("mrpc accuracy", baseline=True))[-1] == ["trivial baseline", ""]
    by_set = mixed.show("mrpc accuracy", across="arm", baseline=True)
    assert texts_of(by_set)[-1] == ["trivial baseline", "0.75", "0.6"]


def test_one_metric_is_plotted_against_another(tmp_path, monkeypatch):
    from matplotlib.axes import Axes

    drawn, plot = [], Axes.plot
    monkeypatch.setattr(Axes, "plot", lambda self, *data, **style: drawn.append(data) or plot(self, *data, **style))
    cells = [
        Cell(arm={"step": str(step), "size": size}, seed=0, metrics={"loss": 8 / step}, costs={"flops": step * cost})
        for size, cost in {NASTY[3]: 1e12, "large": 4e12}.items()
        for step in (1, 4)
    ]
    table = gb.Table(cells=tuple(cells))
    table.plot(tmp_path / "steps.svg", "step", "flops", log="xy")
    assert [data[:2] for data in drawn if "o-" in data] == [((1, 4), (1e12, 4e12)), ((1, 4), (4e12, 16e12))]
    labels = list(ElementTree.parse(tmp_path / "steps.svg").getroot().itertext())
    assert NASTY[3] in labels and not any("mathdefault" in text for text in labels)
    assert texts_of(table)[0] == ["step", "size", "loss"] and texts_of(table.show("flops"))[1][2] == "1.000e+12"
    with pytest.raises(gb.UsageError, match="Not every label of size is a number"):
        table.plot(tmp_path / "size.svg", "size", "loss")
    with pytest.raises(gb.UsageError, match="f1 is not always above 0"):
        table_of({"1": [0], "2": [1]}).plot(tmp_path / "zero.svg", "arm", "f1", log="y")


def test_a_table_in_a_notebook_and_in_pandas():
    table = table_of({NASTY[1]: [1, None], "b": [3, 5]}).show(title=NASTY[1]).noting(NASTY[1])
    page = ElementTree.fromstring(table._repr_html_().replace("<br>", "<br/>"))
    assert list(page.itertext()).count(NASTY[1]) == 3 and page.find(".//script") is None
    frame = table.to_pandas()
    assert frame.groupby("arm")["f1"].mean().to_dict() == {NASTY[1]: 1, "b": 4}
    assert frame["state"].tolist() == ["done", "failed", "done", "done"] and frame["seed"].tolist() == [0, 1, 0, 1]
