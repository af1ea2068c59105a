import csv
import json
import os
import shutil
import statistics

import pytest

from tests import shrunken
from tests.commands import bind, results
from tests.support import TOY, cli, refused, write_csv_data

NASTY = "</td><script>document.title='run'</script> & <b>50%</b>"
NAME = "=a_$1 & <i>|b"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two seeds, with a reference and a run's name that look like markup. The data is gone afterwards."""
    folder = tmp_path_factory.mktemp("runs")
    data = write_csv_data(folder / "data", test=6)
    with (data / "captions.csv").open("a", newline="") as file:
        csv.writer(file).writerow(["test00.png", NASTY, "test"])
    flags = [flag for flag in shrunken.arguments("scst", folder) if "scenes" not in flag]
    for seed, name in enumerate((NAME, "second")):
        cli(
            *flags,
            *bind(f"SEED={seed}", "xe/adamw.learning_rate=0.1", "xe/Stage.steps=30", "EVAL_EVERY=0.5"),
            f"--data={data}",
            f"--workdir={folder / name}",
        )
    shutil.rmtree(data)
    return folder / NAME, folder / "second"


def test_tables_give_mean_and_spread_and_keep_text_as_text(runs, tmp_path):
    reported = cli("report", *runs, f"--out={tmp_path / 'table.csv'}", "--json").json
    ciders = [results(run)["scst"]["test"]["scores"]["cider"] for run in runs]
    row = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))[1]
    assert (row["runs"], row["stage"], row["seeds"]) == (f"'{NAME}, second", "scst", "2")
    assert (float(row["cider"]), float(row["cider_std"])) == pytest.approx(
        (statistics.mean(ciders), statistics.stdev(ciders))
    )
    assert reported["test"]["difference"] == pytest.approx(ciders[1] - ciders[0])
    for name, escaped in (
        ("table.tex", r"=a\_\$1 \& \textless{}i\textgreater{}\textbar{}b"),
        ("table.md", r"=a\_\$1 \& \<i\>\|b"),
    ):
        cli("report", *runs, f"--out={tmp_path / name}")
        assert escaped in (tmp_path / name).read_text()
    assert "ending of --out" in refused("report", *runs, "--out=report.pdf")


def test_unfinished_and_incomparable_runs_are_flagged(runs, tmp_path):
    cli(TOY, f"--workdir={tmp_path / 'whole'}")
    cli(TOY, *bind("SEED=1"), f"--workdir={tmp_path / 'half'}", "--stop_after=4")
    reported = cli(
        "report", runs[0], tmp_path / "whole", tmp_path / "half", f"--out={tmp_path / 'page.html'}", "--json"
    ).json
    row = reported["rows"][-1]
    assert row["scores"]["loss"] == {
        "mean": results(tmp_path / "whole")["fit"]["test"]["scores"]["loss"],
        "std": None,
    }
    assert [note.split(":")[0] for note in row["notes"]] == ["unfinished", "incomparable"]
    assert "p" not in reported["test"]


@pytest.fixture
def browser(tmp_path):
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        pytest.skip("needs chromium and chromedriver on the PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    quiet = (
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "disable-quic",
        "no-first-run",
    )
    flags = ["headless", "disable-gpu", f"user-data-dir={tmp_path / 'profile'}", *quiet]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def test_a_folders_page_marks_the_chosen_setting(browser, tmp_path):
    for name, rate in ((NAME, 0.0001), ("fast", 0.05)):
        cli(TOY, *bind(f"adam.learning_rate={rate}"), f"--workdir={tmp_path / 'runs' / name}")
    cli("report", tmp_path / "runs", f"--out={tmp_path / 'page.html'}")
    browser.get((tmp_path / "page.html").as_uri())
    assert browser.find_element("css selector", ".chosen td").text == "0.05"
    assert NAME in browser.find_element("id", "configuration").text
    assert browser.get_log("browser") == []


def test_the_page_works_in_a_browser(runs, browser, tmp_path):
    cli("report", *runs, f"--out={tmp_path / 'page.html'}")
    browser.get((tmp_path / "page.html").as_uri())
    assert browser.title.startswith(NAME)
    text = browser.find_element("tag name", "body").text
    assert NASTY in text and "Experiment.seed" in text
    assert browser.execute_script(
        "return [...document.images].every(x => x.naturalWidth && x.src.startsWith('data:'))"
    )
    assert browser.get_log("browser") == []

    first, last = (
        json.loads(file.read_text())["scores"]
        for file in (runs[0] / "details/xe.json", runs[1] / "details/scst.json")
    )
    buttons = browser.find_elements("css selector", ".gallery button")
    for button, values in (
        (buttons[1], first),
        (buttons[-1], [b - a for a, b in zip(first, last, strict=True)]),
    ):
        assert len(set(values)) > 3
        for descending in (True, False):
            button.click()
            order = browser.execute_script(
                "return [...document.querySelector('.gallery tbody').rows].map(x => x.cells[0].innerText - 1)"
            )
            assert [values[index] for index in order] == sorted(values, reverse=descending)
