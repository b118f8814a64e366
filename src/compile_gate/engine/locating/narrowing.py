"""Narrows a fault down to the smallest range of lines that still shows it. Every step is confirmed by a trial."""

from collections.abc import Callable, Iterator

Span = tuple[int, int]  # the first line, and the one after the last
Shows = Callable[[Span], bool]  # runs a span, and returns whether the fault appears


def _halves(span: Span, from_the_end: bool) -> list[Span]:
    """Return the two halves of a span and, if it has more than three lines, its middle half.

    The middle half covers the cut, which may have separated two lines that go wrong only together.
    """
    first, end = span
    middle = (first + end) // 2
    quarter = (end - first + 2) // 4
    halves = [(first, middle), (middle, end)]
    if from_the_end:
        halves.reverse()
    if end - first > 3:
        halves.append((first + quarter, end - quarter))
    return halves


def _trimmed(span: Span, shows: Shows) -> Iterator[Span]:
    """Yield ever shorter spans that still show the fault, by cutting lines off the start and then off the end."""
    for side in ("start", "end"):
        cut = (span[1] - span[0]) // 2
        while cut:
            first, end = span
            if side == "start":
                first += cut
            else:
                end -= cut
            if first < end and shows((first, end)):
                span = (first, end)
                yield span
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
    if is_confirmed:
        yield span
    while span[1] - span[0] > 1:
        half = next(filter(shows, _halves(span, from_the_end)), None)
        if half is None:
            break
        span = half
        is_confirmed = True
        yield span
    if not is_confirmed and not shows(span):
        return
    yield span
    yield from _trimmed(span, shows)
