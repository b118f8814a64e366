"""Small helpers for writing messages."""

import difflib
from collections.abc import Iterable, Sequence


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the nearest known word or else lists some."""
    choices = list(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f" Did you mean {close[0]!r}?"
    if not choices:
        return ""
    return f" Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}."


def quote(text: object) -> str:
    """Mark a name or a piece of code in a message. Renderers show what stands between backticks as code."""
    return "`" + " ".join(str(text).replace("`", "'").split()) + "`"


def plural(count: float, noun: str) -> str:
    """Return the count and the noun, such as "1 case" or "2 passes"."""
    return f"{count:g} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def capital(text: str) -> str:
    """Return the text with its first letter in upper case, and the rest unchanged."""
    return text[:1].upper() + text[1:]


def listed(words: Sequence[str]) -> str:
    """Join words as in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def name_ranks(ranks: Sequence[int], world_size: int) -> str:
    """Return a phrase such as "rank 1", "ranks 1 and 3" or "all ranks"."""
    if len(ranks) == world_size:
        return "all ranks"
    return f"rank{'s' if len(ranks) > 1 else ''} {listed([str(rank) for rank in ranks])}"
