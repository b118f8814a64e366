"""Loads the Jinja templates, with the filters that make untrusted text safe in markdown and in HTML."""

import functools

import jinja2
from markupsafe import Markup, escape

from compile_gate.report import figures, text, view
from compile_gate.text.quantities import show
from compile_gate.text.wording import plural


def _html_prose(message: str) -> Markup:
    """Return a message as HTML, with the text between backticks as code."""
    html = Markup()
    for is_code, part in text.pieces(message):
        html += Markup("<code>{}</code>").format(part) if is_code else escape(part)
    return html


@functools.cache
def template(name: str) -> jinja2.Template:
    """Return a template by its file name.

    HTML is escaped automatically. In markdown, every value must go through `prose`, `code` or `fence`.
    """
    html = ".html" in name
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("compile_gate.report"),
        autoescape=html,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"prose": _html_prose if html else text.prose, "show": show, "plural": plural}
    environment.filters |= {"code": text.code, "cell": text.cell, "fence": text.fence, "printable": text.printable}
    environment.globals |= {"view": view, "figures": figures, "icons": view.ICONS}
    return environment.get_template(name)
