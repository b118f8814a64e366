"""Small helpers for writing messages."""

import difflib
from collections.abc import Iterable, Sequence


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the nearest known word or else lists some."""
    choices = list(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    if close:
        return f" Did you mean {close[0]!r}?"
    if not choices:
        return ""
    shown = ", ".join(choices[:20])
    if len(choices) > 20:
        shown += ", ..."
    return f" Choose from: {shown}."


def quote(text: object) -> str:
    """Mark a name or a piece of code in a message. Renderers show what stands between backticks as code."""
    return "`" + " ".join(str(text).replace("`", "'").split()) + "`"


def plural(count: float, noun: str) -> str:
    """Return the count and the noun, such as "1 case" or "2 passes"."""
    if count == 1:
        return f"{count:g} {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:g} {noun}{ending}"


def capital(text: str) -> str:
    """Return the text with its first letter in upper case, and the rest unchanged."""
    return text[:1].upper() + text[1:]


def listed(words: Sequence[str]) -> str:
    """Join words as in "a, b and c"."""
    all_but_last = ", ".join(words[:-1])
    parts = [all_but_last, *words[-1:]]
    return " and ".join(part for part in parts if part)


def name_ranks(ranks: Sequence[int], world_size: int) -> str:
    """Return a phrase such as "rank 1", "ranks 1 and 3" or "all ranks"."""
    if len(ranks) == world_size:
        return "all ranks"
    noun = "ranks" if len(ranks) > 1 else "rank"
    numbers = listed([str(rank) for rank in ranks])
    return f"{noun} {numbers}"
