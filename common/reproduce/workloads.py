"""Rough sizes of the evaluations, so that a dry run needs no download."""

from common.config.evaluation import Evaluation

# A benchmark's rows, the sequences that a row makes, and their typical length in tokens.
BENCHMARKS = {
    "wikitext": (62, 1, 5000),
    "lambada_openai": (5153, 1, 80),
    "piqa": (1838, 2, 35),
    "hellaswag": (10042, 4, 85),
    "winogrande": (1267, 2, 25),
    "arc_easy": (2376, 4, 35),
    "arc_challenge": (1172, 4, 40),
    "social_iqa": (1954, 3, 35),
    "boolq": (3270, 2, 150),
    "swde": (1111, 1, 1500),
    "squad_completion": (2984, 1, 250),
    "fda": (1102, 1, 2500),
    "narrativeqa": (200, 1, 30000),
    "qasper": (200, 1, 5000),
    "multifieldqa_en": (150, 1, 7000),
    "hotpotqa": (200, 1, 13000),
    "2wikimqa": (200, 1, 7000),
    "musique": (200, 1, 16000),
}
NEEDLES, TEXTS = 500, 256  # the default counts of generated examples, and of held-out sequences


def sequences_of(asked: Evaluation, context: int) -> list[tuple[int, int]]:
    """Return pairs of a count of sequences and their length, for a model of that context."""
    lengths, work = asked.lengths or [context], []
    for task in asked.tasks or [""]:
        if task in BENCHMARKS:
            rows, each, typical = BENCHMARKS[task]
            count = min(rows, asked.samples or rows) * each
            work += [(count, min(typical, length)) for length in lengths]
        else:
            count = asked.samples or (NEEDLES if asked.is_generated else TEXTS)
            work += [(count, length) for length in lengths]
    return work
