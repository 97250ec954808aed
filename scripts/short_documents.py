"""Cut a corpus into short documents and shuffle them, so that unrelated ones share a sequence.

    python scripts/short_documents.py corpus/train short/train.jsonl

A document ends at the first line break after `--characters` characters.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

from common.data.shards import find_files, local_shards
from common.errors import UserError


def pieces(text: str, characters: int) -> Iterator[str]:
    for piece in re.finditer(rf"\S.{{0,{characters - 1}}}[^\n]*", text, re.DOTALL):
        yield piece[0].rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="a file, folder or glob, as for data.path")
    parser.add_argument("out", type=Path, help="a new JSONL file")
    parser.add_argument("--characters", type=int, default=700, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.characters < 1:
        parser.error("--characters must be at least 1.")
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Choose a new file.")
    try:
        shards = local_shards(find_files("corpus", arguments.corpus, "text"), "text")
        texts = (text for shard in shards for text in shard.documents())
        documents = [piece for text in texts for piece in pieces(text, arguments.characters)]
    except UserError as error:
        parser.error(str(error))
    random.Random(0).shuffle(documents)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"text": document}) + "\n" for document in documents)
    arguments.out.write_text("".join(rows), "utf-8")
    print(f"{arguments.out}: {len(documents):,} documents")


if __name__ == "__main__":
    main()
