"""Saved reports: opening, rendering, gating and comparing them."""

import html
import json
import os
import pty
import re
import subprocess
from importlib import resources

import jsonschema
import pytest
from bench_command import COMMAND, SAMPLE, lowerbench
from browser import look
from markdown_it import MarkdownIt
from msgspec.structs import replace

from lowerbench.report import gates, storage
from lowerbench.report.format import Cost, Finding, Result

HOSTILE = "<script>document.title='x'</script><img src=x> [red]*a*|`b` [c](d) \x1b[2J\n# e"
SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\n", r"\n")


@pytest.fixture
def edited(tmp_path):
    """Saves a copy of the sample after `edit(report, fixed)`, where `fixed` is on Ethos-U."""

    def save(edit, name="edited.json"):
        report = json.loads(SAMPLE.read_text())
        edit(report, report["results"][-1])
        (tmp_path / name).write_text(json.dumps(report))
        return tmp_path / name

    return save


@pytest.fixture
def hostile(edited):
    def edit(report, fixed):
        stock = report["results"][-2]
        stock["model"] = fixed["model"] = HOSTILE
        stock["delegation"]["fallbacks"][0].update(modules=[HOSTILE], reason='" onclick="x')
        fixed["findings"][0]["module"] = HOSTILE
        fixed["notes"] = [HOSTILE]

    return edited(edit)


def test_the_shipped_schema_is_current_and_accepts_the_first_reports():
    shipped = json.loads((resources.files("lowerbench.report") / "report.schema.json").read_text())
    assert json.loads(lowerbench("schema").out) == shipped, "save `lowerbench schema` over it"
    jsonschema.Draft202012Validator.check_schema(shipped)
    jsonschema.validate(json.loads(SAMPLE.read_text()), shipped)


def test_a_version_1_report_opens():
    finished = lowerbench("show", SAMPLE)
    rows = [line.split()[:3] for line in finished.out.splitlines()]
    assert ["coreml", "stock", "load_failed"] in rows
    assert ["ethos-u55", "fixed", "ok"] in rows
    assert "Vela est." in finished.out
    assert max(map(len, finished.out.splitlines())) <= 100


@pytest.mark.parametrize("form", ["terminal", "markdown", "html", "matrix"])
def test_only_the_required_fields_are_needed_and_new_ones_are_ignored(tmp_path, form):
    result = {"model": "net", "target": "npu", "variant": "fixed", "status": "ok", "pte": None}
    report = {"schema_version": 1, "results": [result | {"later": 1}]}
    (tmp_path / "report.json").write_text(json.dumps(report), encoding="utf-8-sig")
    assert "Fixed: 1 of 1 ok." in lowerbench("show", tmp_path, "--format", form).out


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "not JSON"),
        (SAMPLE.read_text()[:500], "cut short"),
        ("[]", "not a lowerbench report"),
        ('{"schema_version": 1, "results": [{}]}', "$.results[0]"),
        ('{"schema_version": 2, "results": []}', "Upgrade lowerbench"),
    ],
    ids=["empty", "truncated", "list", "incomplete", "newer"],
)
def test_a_bad_report_gives_one_message(tmp_path, content, words):
    (tmp_path / "report.json").write_text(content)
    assert words in lowerbench("compare", SAMPLE, tmp_path).error()


def test_reports_from_several_machines_are_shown_together(edited):
    def other_machine(report, fixed):
        report["results"] = [fixed | {"target": "ethos-u85"}, fixed | {"status": "mismatch"}]

    out = lowerbench("show", SAMPLE, SAMPLE, edited(other_machine), "--format=matrix").out
    assert "| model | xnnpack | coreml | ethos-u55 | ethos-u85 |" in out
    # A repeat is shown once, and a conflict twice.
    assert out.count("pose_flip") == 2
    assert "Fixed: 4 of 5 ok." in out


def on_cpu(report, fixed):
    fixed["delegation"].update(operators=100, delegated_operators=89, delegates=2)


@pytest.mark.parametrize(
    ("option", "code"),
    [
        ("--min-coverage=89", 0),
        ("--min-coverage=90", 1),
        ("--max-delegates=2", 0),
        ("--max-delegates=1", 1),
    ],
)
def test_thresholds_gate_the_fixed_variant(edited, option, code):
    finished = lowerbench("show", edited(on_cpu), option)
    assert finished.code == code
    assert option.partition("=")[0] in finished.out
    assert ("Met: " in finished.out) == (not code)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda report, fixed: fixed.update(status="unverified"), "ok -> unverified"),
        (lambda report, fixed: report["results"].pop(), "missing from the new report"),
        (lambda report, fixed: fixed["delegation"].update(delegates=2), "delegates 1 -> 2"),
        (lambda report, fixed: fixed["delegation"].update(delegated_operators=1), "CPU operators"),
        (lambda report, fixed: fixed["delegation"].update(delegated_macs=1), "MAC coverage"),
        (lambda report, fixed: fixed["latency"].update(cycles=10**9), "Vela's cycles"),
        (lambda report, fixed: fixed.update(latency=None), "cycles has gone missing"),
        (lambda report, fixed: fixed.update(delegation=None), "coverage has gone missing"),
        (lambda report, fixed: fixed["cost"].update(sram_bytes=10**9), "SRAM"),
        (lambda report, fixed: fixed["accuracy"]["eager"].update(sqnr_db=12), "-> 12.0 dB"),
    ],
)
def test_compare_fails_on_a_regression_and_not_on_its_reverse(edited, edit, words):
    worse = edited(edit)
    finished = lowerbench("compare", SAMPLE, worse)
    assert finished.code == 1
    assert words in finished.out
    assert lowerbench("compare", worse, SAMPLE).code == 0


@pytest.mark.parametrize(
    ("edit", "option", "words"),
    [
        (lambda report, fixed: report.update(complete=False), "--max-delegates=9", "incomplete"),
        (lambda report, fixed: report.update(results=[]), "--min-coverage=1", "lacks fixed"),
        (lambda report, fixed: report["results"].pop(), "--min-coverage=1", "lacks fixed"),
        (lambda report, fixed: None, "--min-eager-sqnr=60", "below --min-eager-sqnr 60"),
        (lambda report, fixed: None, "--max-sram=1GiB", "no total of SRAM"),
    ],
)
def test_a_gate_passes_nothing_that_it_could_not_check(edited, edit, option, words):
    finished = lowerbench("show", edited(edit), option)
    assert (finished.code, words in " ".join(finished.out.split())) == (1, True)
    assert lowerbench("show", edited(edit)).code == 0


@pytest.mark.parametrize("form", ["terminal", "markdown"])
def test_low_agreement_and_a_missing_float_reference_stand_in_the_table(edited, form):
    def edit(report, fixed):
        fixed["accuracy"]["eager"]["top1_agreement"] = 2 / 3
        report["results"][1]["accuracy"]["float_reference"] = False

    table = lowerbench("show", edited(edit), "--format", form).out.partition("error: the largest")[
        0
    ]
    assert "Top-1 agreement with eager is 67%" in table
    assert "no float reference" in table


@pytest.mark.parametrize("form", ["terminal", "markdown", "html"])
def test_a_large_error_beside_ok_and_a_near_tie_are_explained(edited, form):
    def edit(report, fixed):
        fixed["accuracy"]["eager"].update(max_share=0.043, top1_agreement=1 / 3, top1_margin=0.02)

    out = html.unescape(lowerbench("show", edited(edit), "--format", form).out)
    assert "The error is 4.3% of the output's range, and comes from quantizing." in out
    assert "Each miss is a near-tie: eager's class leads by up to 2.0%" in out


def test_labels_are_shown_as_the_share_that_differs(edited):
    def edit(report, fixed):
        fixed["accuracy"]["eager"].update(max_error=7, label_share=0.0125)

    out = lowerbench("show", edited(edit), "-v").out
    assert ["ethos-u55", "fixed", "ok", "1.25%"] in [line.split()[:4] for line in out.splitlines()]
    assert "largest error 7" not in out


def test_the_kernels_wrap_between_names(edited):
    kernels = [f"quantized_decomposed::dequantize_{n}.out" for n in range(9)]
    saved = edited(lambda report, fixed: fixed.update(signature={"kernels": kernels}))
    lines = [
        line.split()[-1]
        for line in lowerbench("show", saved, "-v").out.splitlines()
        if "::" in line
    ]
    assert len(lines) > 1
    assert all(line.endswith(",") for line in lines[:-1])
    assert "".join(lines) == ",".join(kernels)


@pytest.mark.parametrize(
    ("cost", "notes"),
    [
        ({"pte_bytes": 24 * 2**20}, ["The .pte is 24 MiB, for stock's 4 MiB."]),
        ({"planned_bytes": 2**21}, ["Planned memory is 2 MiB, for stock's 1 MiB."]),
        ({"lowering_seconds": 29}, ["Lowering took 29 s, for stock's 1 s."]),
        ({"pte_bytes": 9 * 2**19, "planned_bytes": 0, "lowering_seconds": 4}, []),
        ({"lowering_seconds": None}, []),
    ],
)
def test_a_cost_well_beyond_stocks_is_a_note(cost, notes):
    usual = Cost(pte_bytes=4 * 2**20, planned_bytes=2**20, lowering_seconds=1)
    stock = Result(model="", target="", variant="stock", status="ok", pte=None, cost=usual)
    assert list(gates.costs_beyond(stock, replace(stock, cost=replace(usual, **cost)))) == notes


def test_source_files_are_stored_without_this_machines_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        tmp_path / "nets" / "model.py": "nets/model.py",
        tmp_path / ".venv/lib/site-packages/timm/models/resnet.py": "timm/models/resnet.py",
        tmp_path.parent / "elsewhere" / "model.py": "model.py",
        "": "",
    }
    found = tuple(Finding(rule="", kind="", operator="", reason="", file=str(f)) for f in files)
    result = Result(model="", target="", variant="fixed", status="ok", pte=None, findings=found)
    assert [f.file for f in storage.with_relative_files(result).findings] == list(files.values())


def test_a_count_that_has_gone_missing_fails_and_one_on_another_core_is_not_compared(edited):
    def counted(name, cpu, instructions):
        latency = {"kind": "counted", "ms": 0, "cpu": cpu, "instructions": instructions}
        return edited(lambda report, fixed: fixed.update(latency=cpu and latency), name)

    old = counted("old.json", "cortex-a76", 1000)
    assert lowerbench("compare", old, counted("a53.json", "cortex-a53", 2000)).code == 0
    finished = lowerbench("compare", old, counted("uncounted.json", None, None))
    assert (finished.code, "instructions has gone missing" in finished.out) == (1, True)


def test_the_details_are_left_to_verbose():
    short, long = (lowerbench("show", SAMPLE, *options).out for options in ([], ["--verbose"]))
    assert len(short.splitlines()) <= 24 < len(long.splitlines())
    assert "Core ML allows" in " ".join(long.split())
    assert "--verbose" in short.splitlines()[-1]


def test_compare_ignores_stock_and_measured_times(edited):
    def edit(report, fixed):
        report["results"][-2]["status"] = "run_failed"
        report["results"][1]["latency"]["ms"] *= 3

    assert lowerbench("compare", SAMPLE, edited(edit)).code == 0


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(no_color, coloured):
    reader, writer = pty.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run(
        [*COMMAND, "compare", SAMPLE, SAMPLE], stdout=writer, env=environment, check=True
    )
    assert (b"\x1b[" in os.read(reader, 4096)) == coloured
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("options", [[], ["--verbose"]])
def test_names_stay_text_in_the_terminal(hostile, options):
    out = lowerbench("show", hostile, *options).out
    assert SHOWN in out
    assert "\x1b" not in out


@pytest.mark.parametrize("form", ["markdown", "matrix"])
def test_names_stay_text_in_markdown(hostile, form):
    text = lowerbench("show", hostile, "--format", form).out
    page = MarkdownIt().enable("table").render(text)
    assert not re.search("<(script|img|a|em|h1)", page)
    assert f"<td><code>{SHOWN}</code></td>" in html.unescape(page)


def test_show_writes_a_file_but_not_over_someone_elses(tmp_path):
    assert lowerbench("show", SAMPLE, "-o", tmp_path / "all.HTML").code == 0
    assert lowerbench("show", SAMPLE, "-o", tmp_path / "all.HTML").code == 0
    assert (tmp_path / "all.HTML").read_text().startswith("<!doctype html>")
    (tmp_path / "notes.md").write_text("mine")
    assert "did not write it" in lowerbench("show", SAMPLE, "-o", tmp_path / "notes.md").error()


# Runs in a frame around the page, since the page itself allows no script.
PROBE = """<iframe width=1300 height=900 srcdoc="{page}" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  document.body.textContent = JSON.stringify({{
    title: page.title,
    foreign: all('script, img, link, [src], [onclick]').length,
    models: all('tbody th').map(heading => heading.textContent),
    links: all('a').every(link => page.querySelector(link.getAttribute('href'))),
    pairs: all('td .pair').map(pair => [...pair.children].map(side => box(side).toJSON())),
    strip: [...all('tbody tr:last-child .strip')[0].children].map(
      stretch => [stretch.className, box(stretch).width, stretch.title]),
  }})"></iframe>"""


def test_the_page_in_chromium(hostile, tmp_path):
    page = lowerbench("show", hostile, "--format=html").out
    assert not re.search(r"https?:|url\(", page)
    seen = look(PROBE, page, tmp_path)

    assert (seen["title"], seen["foreign"], seen["links"]) == ("lowerbench report", 0, True)
    assert seen["models"][-1] == SHOWN
    assert len(seen["pairs"]) == 3
    for stock, fixed in seen["pairs"]:
        assert stock["top"] == fixed["top"]
        assert stock["right"] <= fixed["left"]
    stretches = json.loads(hostile.read_text())["results"][-2]["delegation"]["stretches"]
    kinds = ["delegated" if stretch["delegated"] else "cpu" for stretch in stretches]
    assert [kind for kind, _, _ in seen["strip"]] == kinds
    assert all(width >= 2 for _, width, _ in seen["strip"])
    assert all("aten.flip" in title for kind, _, title in seen["strip"] if kind == "cpu")
