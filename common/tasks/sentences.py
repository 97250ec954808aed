"""Where the sentences of prose begin and end, in any script."""

import regex

CLOSERS = r"[\"'\p{Pe}\p{Pf}]*+"
# The group `gap` is the white space between two sentences.
GAP = regex.compile(
    rf"""
    [.!?] (?<!\b(?:\p{{Lu}}|Mrs?|Ms|Dr|St|Jr|No|vs).) {CLOSERS} (?P<gap>\s++) (?=\P{{Ll}})
    # Other scripts' marks, such as 。 and ।, abbreviate nothing and need no space after them.
    | (?!．\d) [\p{{Sentence_Terminal}}--[.!?]] \p{{Sentence_Terminal}}*+ {CLOSERS} (?P<gap>\s*+)
    | (?<=\p{{Han}}) [!?]++ {CLOSERS} (?P<gap>\s*+)
    # Thai has no mark, and puts a space between sentences only.
    | (?<=\p{{Thai}}) (?P<gap>\s++) (?=\p{{Thai}})
    | (?P<gap>\n[^\S\n]*+\n\s*+)
    """,
    regex.VERBOSE | regex.VERSION1,
)

Span = tuple[int, int]


def sentence_spans(text: str) -> list[Span]:
    return spans_between([gap.span("gap") for gap in GAP.finditer(text)], len(text))


def spans_between(gaps: list[Span], length: int) -> list[Span]:
    starts, ends = [0, *(end for _, end in gaps)], [*(start for start, _ in gaps), length]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]
