"""What slots do with a corrected fact, and how their cost depends on the text's length.

python scripts/measure_slots.py pretrained/smollm2-135m-squad squad-validation.jsonl.gz
"""

import random
import re
import sys
import time
from collections import Counter
from functools import partial
from statistics import median

from common.base.measure import peak_bytes
from common.config.data import QaSettings
from common.tasks.qa_data import QaData
from common.tasks.qa_rows import QaRow
from mone.model.loading import load
from mone.model.reader import Reader

CORRECTIONS, ROUNDS = 100, 15
YEAR = re.compile(r"1\d{3}")


def corrections(reader: Reader, rows: list[QaRow]) -> None:
    """Write a paragraph, and then its answer's sentence again with another year."""
    outcomes: Counter[str] = Counter()
    dated = [
        row
        for row in rows
        if YEAR.fullmatch(row.answers[0]) and row.context.count(row.answers[0]) == 1
    ]
    for row in dated[:CORRECTIONS]:
        old, new = row.answers[0], str(int(row.answers[0]) + 7)
        sentence = next(each for each in re.split(r"(?<=\.) ", row.context) if old in each)
        first = reader.write(row.context)
        if reader.ask(first, row.question) != old:
            outcomes["wrong before the correction"] += 1
            continue
        answer = reader.ask(reader.write(sentence.replace(old, new), first), row.question)
        outcomes[{old: "the old year", new: "the new year"}.get(answer, "another answer")] += 1
    print(dict(outcomes))


def costs(reader: Reader, rows: list[QaRow]) -> None:
    """An answer's time depends on its length, so the same question gets its first token alone."""
    text = reader.tokenizer.encode("\n\n".join(dict.fromkeys(row.context for row in rows[:400])))
    memories = {length: reader.write_tokens([text[:length]]) for length in (1024, 32768)}
    seconds: dict[int, list[float]] = {length: [] for length in memories}
    for row in rows[:ROUNDS]:
        for length, memory in memories.items():
            start = time.process_time()
            reader.ask(memory, row.question, max_new_tokens=1)
            seconds[length].append(time.process_time() - start)
    for length, times in seconds.items():
        print(f"A question's first token, after {length:,} tokens: {1e3 * median(times):.0f} ms")
    for length in (8192, 32768):
        peak = peak_bytes(partial(reader.write_tokens, [text[:length]]), reader.device)
        print(f"Peak of live tensors, writing {length:,} tokens: {peak / 1e6:.0f} MB")


def main(run: str, path: str) -> None:
    reader, rows = load(run), QaData(QaSettings(path=path, validation_path=path)).tests
    random.Random(0).shuffle(rows)
    corrections(reader, rows)
    costs(reader, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
