"""The six English question-answering tasks of LongBench (Bai et al., arXiv 2308.14508)."""

import re
import string
from collections import Counter
from functools import partial
from importlib import resources

import yaml

from common.errors import UserError
from common.tasks.benchmarks import LONGBENCH, load_rows
from common.tasks.prompts import Prompts
from common.tasks.task import Item, Request, Task


class LongBench(Task):
    """A length is the limit of the prompt, past which its middle is cut out."""

    names = tuple(LONGBENCH)

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.rows, self.settings = load_rows(name, request.data_dir, request.stand_ins)
        self.count = request.count(len(self.rows))
        file = resources.files("lm_eval") / "tasks" / "longbench" / f"{name}.yaml"
        definition = yaml.load(file.read_text("utf-8"), yaml.BaseLoader)
        self.template = definition["doc_to_text"]
        self.room = int(definition["generation_kwargs"]["max_gen_toks"])
        if any("answer_prefix" in row for row in self.rows):
            self.corrections = ("instructions_once",)

    def default_length(self, context: int) -> int:
        if context < self.room + 2:
            raise UserError(
                f"A context of {context} is too short for {self.name}'s {self.room} new tokens.",
                "Give a limit with eval.lengths=.",
            )
        return context - self.room

    def item(self, index: int, length: int | None) -> Item:
        row = self.rows[index]
        context, question = row["context"], row["question"]
        if "answer_prefix" in row:  # NVIDIA/kvpress built the Hub's copy, with the template in it
            filled = context + question + row["answer_prefix"]
            context = context.removeprefix(self.template.partition("{{")[0])
            question = question.removeprefix("Question: ").strip()
        else:
            filled = re.sub(r"\{\{(\w+)\}\}", lambda name: row[name[1]], self.template)
        prompt = self.prompts.question(filled)
        facts = {"question": question, "answers": row["answers"], "cut": False}
        if length is not None and len(prompt) > length:
            half = max(1, length // 2)
            prompt, facts["cut"] = prompt[:half] + prompt[-half:], True
        return Item(prompt, partial(best_f1, row["answers"]), facts, context)


def best_f1(answers: list[str], prediction: str) -> dict[str, float]:
    said, scores = _words(prediction), []
    for wanted in map(_words, answers):
        shared = (said & wanted).total()
        scores.append(2 * shared / (said.total() + wanted.total()) if shared else 0.0)
    return {"f1": max(scores)}


def _words(text: str) -> Counter[str]:
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", plain).split())
