"""What the renderers say, and that nobody's text can act in them."""

import csv
import dataclasses
import io
import os
import re
import shlex
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import cmarkgfm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made import case, comparison, measurement, results, scaled, timing
from support import tool

from compile_gate.github import job
from compile_gate.report import html, junit, markdown, plain, scorecard, text, view
from compile_gate.schema.measurement import About, Coverage, CudaGraphs, CustomMetric, Event, Kernels, Profile
from compile_gate.schema.record import Location
from compile_gate.schema.results import CheckStatus, Failure, Figure, Finding, Loosened
from compile_gate.schema.values import Difference, Place

pytestmark = pytest.mark.unit

ITEM = Event(kind="Tensor.item()", file="src/policy.py", line=88, code="scale = logits.max().item()")
REGRESSED = measurement(
    graph_breaks=(ITEM,),
    kernels=Kernels(per_call=41, families={"gemm": 20, "add": 21}),
    timing=timing(scaled(1.36), stages={"prefix": scaled(0.3), "denoise": scaled(0.9)}),
)
PIECES = ["`", "```", "|", "\\", "\n", "\r", " ", "<img src=x>", "</details>", "<!--", "@team", "#12", "[a](http://e.example)",
          "::error::x", "##[error]", "$(id)", "'", "=1+1", "**", "# ", "- ", "\x1b[31m", "\x00", "a", "&lt;", "~~~"]  # fmt: skip
hostile_text = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.prose, self.code, self._in_code = [], "", "", 0
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._in_code += tag == "code"

    def handle_endtag(self, tag):
        self.tags.append(f"/{tag}")
        self._in_code -= tag == "code"

    def handle_comment(self, data):
        self.tags.append("comment")

    def handle_data(self, data):
        if self._in_code:
            self.code += data
        else:
            self.prose += data


def rendered(source):
    return cmarkgfm.github_flavored_markdown_to_html(source, options=cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE)


def everywhere(word):
    """Results with this text in every place that text can be."""
    place = Location(file=word, line=1)
    finding = Finding(
        check=word, severity="fail", message=word, location=place, code=word, details=(word,), fix=word, acceptable=True
    )
    now = measurement(
        graph_breaks=(Event(kind=word, file=word, line=2),),
        custom={f"m{word}": CustomMetric(value=1, unit=word)},
        about=About(info={f"i{word}": word}),
        kernels=Kernels(per_call=1, families={word: 1}),
        timing=timing(stages={word: scaled(0.5)}),
    )
    figure = Figure(check=word, name=word, unit=word, now=2, baseline=1, allowed=word, status="worse")
    account = CheckStatus(check=word, status="left_out", looked_at=1, unit=word, reason=word, left_out_by="flag")
    error = Failure(phase=word, message=word, location=place, log=word)
    return results(
        case(word, now, runner=word, findings=(finding,), figures=(figure,), errors=(error,), checks=(account,)),
        case(f"{word}2", runner=word, findings=(dataclasses.replace(finding, severity="warn"),), skip_reason=word),
        errors=(error,),
        notes=(word,),
        findings=(finding,),
        against=word,
        options=("--runner", word, word, word),
        loosened=(Loosened(subject=word, what=word, old=word, new=word),),
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(hostile_text)
def test_text_stays_text(word):
    word = f"{word}x"
    hostile, tame = everywhere(word), everywhere("x")

    def structure(page):
        return [tag for tag in page.tags if tag not in ("code", "/code")]

    for render in (markdown.render, scorecard.render_markdown):
        page = Page(rendered(render(hostile)))
        assert structure(page) == structure(Page(rendered(render(tame))))
        assert not re.search(r"@|#\d", page.prose)
    assert structure(Page(html.render(hostile))) == structure(Page(html.render(tame)))
    assert len(ElementTree.fromstring(junit.render(hostile)).findall(".//testcase")) == 3
    cells = [cell for row in csv.reader(io.StringIO(scorecard.render_csv(hostile))) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@", "\t", "\r"))]
    log = text.for_log("\n".join(plain.report_lines(hostile, "")))
    assert not re.search(r"(?m)^\s*::|##\[|\x1b", log)
    assert all(re.fullmatch(r"::(error|warning) [^:\r\n]*::[^\r\n]*", line) for line in job.annotations(hostile, "."))
    assert len(shlex.split(view.reproduce(hostile, hostile.cases[0]))) == 6


def test_the_comment_leads_with_the_verdict_and_the_line():
    comment = markdown.render(
        results(
            case(
                "m/policy[batch=8]",
                REGRESSED,
                measurement(timing=timing(stages={"prefix": scaled(0.3), "denoise": scaled(0.6)})),
            ),
            case("m/other"),
        )
    )
    top = comment.partition("<details")[0]
    assert top.startswith("### ❌ compile-gate: 1 of 2 cases regressed\n")
    assert "**`src/policy.py:88`** · New graph break: `Tensor.item()`. · [`graph_breaks`]" in top
    assert ".md)\n```python\nscale = logits.max().item()\n```" in top
    assert "| kernels | 20 | 41 | +105% | 10% more |" in top
    assert "| latency | 1 ms | 1.36 ms | +36%, too noisy to judge on this runner |" in top
    assert "Reproduce: `compile-gate check -k 'm/policy[batch=8]'`" in top
    assert top.count("❌") == 2  # the verdict, and one cause
    assert "m/other" not in top


def test_what_only_a_rule_can_allow_is_not_offered_for_accepting():
    wrong = measurement(
        values=comparison(Difference(place=Place(check="numerics", path="output", call=0), kind="form")),
        graph_breaks=(ITEM,),
    )
    assert "refresh" not in markdown.render(results(case(now=wrong)))
    assert "refresh --from r.json" in markdown.render(
        results(case(now=REGRESSED)), markdown.Setting(sources=("r.json",))
    )


def test_a_thousand_cases_fit_with_failures_first_and_say_what_was_cut():
    def broken(n):
        return dataclasses.replace(REGRESSED, graph_breaks=(dataclasses.replace(ITEM, line=n + 1, code="界" * 200),))

    cases = [case(f"s/ok[{'p' * 200}{n}]") for n in range(500)] + [case(f"s/bad[{n}]", broken(n)) for n in range(500)]
    comment = markdown.render(results(*cases))
    assert len(comment) <= 65_000 and len(comment.encode()) <= 262_144
    assert "#### `s/bad[0]`" in comment and re.search(r"Cut to fit: \d+ more failing cases", comment)
    assert comment.count("<details") == comment.count("</details>")


def test_one_cause_in_a_grid_is_told_once():
    comment = markdown.render(results(*(case(f"s/f[n={n}]", REGRESSED) for n in range(4))))
    assert comment.count("scale = logits") == 1 and "and 3 more cases" in comment
    assert (
        len(
            [
                line
                for line in job.annotations(results(case("a/a", REGRESSED), case("a/b", REGRESSED)), "sub")
                if line.startswith("::error")
            ]
        )
        == 1
    )


def test_annotations_are_relative_to_the_workspace():
    line = next(job.annotations(results(case(now=REGRESSED)), "sub"))
    assert line.startswith("::error file=sub/src/policy.py,line=88,title=graph_breaks%3A s/f::New graph break")


def test_the_scorecard_names_the_best_mode_and_its_break_even():
    modes = {"default": 1.0, "reduce-overhead": 0.5}
    run = results(
        *(
            case(f"s/f[mode={m}]", measurement(timing=timing(scaled(f)), about=About(items=50)))
            for m, f in modes.items()
        )
    )
    assert re.search(
        r"Best mode.*\*\*`reduce-overhead`\*\*.*Compile time: 10 s.*break even: 6,667", scorecard.render_markdown(run)
    )
    rows = list(csv.DictReader(io.StringIO(scorecard.render_csv(run))))
    assert [(float(r["per item (us)"]), float(r["items/s"]), r["best mode"]) for r in rows] == [
        (20, 5e4, ""),
        (10, 1e5, "yes"),
    ]


def test_junit_counts():
    run = results(
        case(),
        case("s/g", REGRESSED),
        case("s/h", verdict="skip"),
        case("s/i", errors=(Failure(phase="p", message="m"),)),
    )
    root = ElementTree.fromstring(junit.render(run))
    assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    allowed = {  # by junit-10.xsd of Jenkins' xUnit plugin, as far as they are of use here
        "testsuites": {"name", "tests", "failures", "errors", "time"},
        "testsuite": {"name", "tests", "failures", "errors", "skipped", "time"},
        "testcase": {"name", "classname", "time"},
        "system-out": set(),
    } | {tag: {"message", "type"} for tag in ("failure", "error", "skipped")}
    assert all(element.attrib.keys() <= allowed[element.tag] for element in root.iter())


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "background"), [(1, "rgb(255, 255, 255)"), (0, "rgb(13, 17, 23)")])
def test_the_page_draws_in_a_browser(tmp_path, scheme, background):
    page = html.render(results(case(now=REGRESSED, reference=measurement())))
    assert not re.search(r"<script|<link|src=|url\(|@import", page)
    probe = """<script>document.title = [getComputedStyle(document.body).backgroundColor,
        ...[...document.querySelectorAll("svg[role] rect:last-of-type, .shares i")].map(e => e.getBoundingClientRect().width > 1)].join(" ")</script>"""
    (tmp_path / "page.html").write_text(page.replace("default-src 'none'", "script-src 'unsafe-inline'") + probe)
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [
        "--disable-sync",
        "--disable-quic",
        f"--user-data-dir={tmp_path}/profile",
        f"--blink-settings=preferredColorScheme={scheme}",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    dom = subprocess.run(
        [tool("chromium"), *flags, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert f"<title>{background}{' true' * 6}</title>" in dom.stdout


def all_reports(run):
    renderers = (markdown.render, html.render, junit.render, lambda each: "\n".join(plain.report_lines(each, "")))
    return [render(run) for render in renderers]


def test_every_report_says_how_much_is_compiled():
    eager = Profile(wall_us=1, host_self_us=1, events=1, operators=200)
    run = results(case(now=measurement(coverage=Coverage(graph_runs=1, outside_ops=2), eager_profile=eager)))
    assert all("99%" in report for report in (*all_reports(run), scorecard.render_markdown(run)))
    assert next(csv.DictReader(io.StringIO(scorecard.render_csv(run))))["compiled (fraction)"] == "0.99"


def test_the_copies_around_a_captured_graph_do_not_count_as_uncompiled():
    coverage = Coverage(
        graph_runs=1, outside_ops=3, outside={"aten::_foreach_copy_": 1, "aten::clone": 1, "aten::add": 1}
    )
    eager = Profile(wall_us=1, host_self_us=1, events=1, operators=4)
    shares = [
        measurement(coverage=coverage, eager_profile=eager, cudagraphs=CudaGraphs(replays_per_call=n)).compiled_share
        for n in (1, 0)
    ]
    assert shares == [0.75, 0.25]


def test_every_report_says_what_was_left_out():
    accounts = (
        CheckStatus(check="latency", status="left_out", left_out_by="flag"),
        CheckStatus(check="memory", status="left_out", left_out_by="rule"),
    )
    for report in all_reports(results(case(checks=accounts))):
        assert re.search(r"Left out by .*latency", report) and re.search(r"Switched off by a rule: .*memory", report)
    assert not [report for report in all_reports(results(case())) if "Left out" in report]


@pytest.mark.parametrize(("new", "word"), [(True, "failed"), (False, "regressed")])
def test_a_new_case_has_not_regressed(new, word):
    run = results(case(now=REGRESSED, new=new))
    assert view.headline(run) == f"1 of 1 case {word}" and "scale = logits" in markdown.render(run)
