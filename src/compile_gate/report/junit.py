"""JUnit XML, for CI systems that are not GitHub: a suite for each runner, and a test for each case."""

from xml.etree import ElementTree

from compile_gate.report import plain, view
from compile_gate.report.text import one_line, printable
from compile_gate.schema.results import Results

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped"}


def _count(element: ElementTree.Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        element.set(attribute, str(sum(1 for _ in element.iter(tag))))


def render(results: Results) -> str:
    root = ElementTree.Element("testsuites", name="compile-gate")
    suites: dict[str, ElementTree.Element] = {}

    def add(runner: str, group: str, name: str, tag: str | None, message: str, lines: list[str]) -> None:
        if runner not in suites:
            suites[runner] = ElementTree.SubElement(root, "testsuite", name=one_line(runner))
        test = ElementTree.SubElement(suites[runner], "testcase", classname=one_line(group), name=one_line(name))
        if tag or lines:
            child = ElementTree.SubElement(test, tag or "system-out", {"message": one_line(message)} if tag else {})
            child.text = printable("\n".join(lines))

    for case in results.cases:
        suite, _, name = case.id.partition("/")
        reasons = [cause.finding.message for cause in view.failures(case)]
        message = next(iter([*reasons, *(error.message for error in case.errors), case.skip_reason]))
        add(
            case.runner,
            suite,
            name,
            _TAGS.get(case.verdict),
            message,
            [*plain.case_lines(case), *plain.extent_lines(case)],
        )
    for error in results.errors:
        add("run", "run", error.phase, "error", error.message, list(plain.error_lines(error)))
    for element in (root, *suites.values()):
        _count(element)
    del root.attrib["skipped"]  # Jenkins' schema allows it only on a suite
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
