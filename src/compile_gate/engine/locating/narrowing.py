"""Narrows a fault down to the smallest range of lines that still shows it. Every step is confirmed by a trial."""

from collections.abc import Callable, Iterator

Span = tuple[int, int]  # the first line, and the one after the last
Shows = Callable[[Span], bool]  # runs a span, and returns whether the fault appears


def _halves(span: Span, from_the_end: bool) -> list[Span]:
    """Return the two halves of a span and, if it has more than three lines, its middle half.

    The middle half covers the cut, which may have separated two lines that go wrong only together.
    """
    first, end = span
    middle, quarter = (first + end) // 2, (end - first + 2) // 4
    halves = [(first, middle), (middle, end)][:: -1 if from_the_end else 1]
    return halves + ([(first + quarter, end - quarter)] if end - first > 3 else [])


def _trimmed(span: Span, shows: Shows) -> Iterator[Span]:
    """Yield ever shorter spans that still show the fault, by cutting lines off the start and then off the end."""
    for direction in (1, -1):
        cut = (span[1] - span[0]) // 2
        while cut:
            shorter = (span[0] + cut, span[1]) if direction > 0 else (span[0], span[1] - cut)
            if shorter[0] < shorter[1] and shows(shorter):
                yield (span := shorter)
            else:
                cut //= 2


def narrowed(lines: int, shows: Shows, *, from_the_end: bool, likely: bool) -> Iterator[Span]:
    """Yield ever smaller spans that show the fault, or nothing if these lines do not show it.

    If the fault is `likely` to be here, the halves are tried before the whole range. `from_the_end` tries the later
    half first.
    """
    span = (0, lines)
    is_confirmed = not likely or lines == 1
    if not lines or (is_confirmed and not shows(span)):
        return
    yield from [span] if is_confirmed else []
    while span[1] - span[0] > 1 and (half := next(filter(shows, _halves(span, from_the_end)), None)):
        span, is_confirmed = half, True
        yield span
    if not is_confirmed and not shows(span):
        return
    yield span
    yield from _trimmed(span, shows)
