"""Renders JUnit XML, for CI systems that are not GitHub: a suite for each runner, and a test for each case."""

from xml.etree import ElementTree

from compile_gate.report import plain, view
from compile_gate.report.text import one_line, printable
from compile_gate.schema.results import CaseResult, Results

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped"}


def _set_counts(element: ElementTree.Element) -> None:
    """Set the attributes that count the tests, failures, errors and skips under an element."""
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        element.set(attribute, str(sum(1 for _ in element.iter(tag))))


def _reason(case: CaseResult) -> str:
    """Return the one sentence that says why a case did not pass."""
    failures = view.failures(case)
    if failures:
        return failures[0].finding.message
    if case.errors:
        return case.errors[0].message
    return case.skip_reason


def render(results: Results) -> str:
    """Return the XML document."""
    root = ElementTree.Element("testsuites", name="compile-gate")
    suites: dict[str, ElementTree.Element] = {}

    def add_test(runner: str, group: str, name: str, tag: str | None, message: str, lines: list[str]) -> None:
        if runner not in suites:
            suites[runner] = ElementTree.SubElement(root, "testsuite", name=one_line(runner))
        test = ElementTree.SubElement(suites[runner], "testcase", classname=one_line(group), name=one_line(name))
        text = printable("\n".join(lines))
        if tag:
            ElementTree.SubElement(test, tag, message=one_line(message)).text = text
        elif lines:
            ElementTree.SubElement(test, "system-out").text = text

    for case in results.cases:
        suite, _, name = case.id.partition("/")
        lines = [*plain.case_lines(case), *plain.extent_lines(case)]
        add_test(case.runner, suite, name, _TAGS.get(case.verdict), _reason(case), lines)
    for error in results.errors:
        add_test("run", "run", error.phase, "error", error.message, list(plain.error_lines(error)))
    for element in (root, *suites.values()):
        _set_counts(element)
    del root.attrib["skipped"]  # Jenkins' schema allows it only on a suite
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
