"""The six English question-answering tasks of LongBench (Bai et al., arXiv 2308.14508)."""

from dataclasses import replace
from importlib import resources

import yaml

from common.errors import UserError
from common.tasks.benchmarks import LONGBENCH, load_rows
from common.tasks.example import Example, Question
from common.tasks.overlap import best_f1, squads_words
from common.tasks.prompts import Prompts
from common.tasks.task import Request, Split, Task


class LongBench(Task):
    """`eval.lengths` limits the prompt. A longer prompt loses its middle."""

    names = tuple(LONGBENCH)
    typical_length = 2**15
    data_keys = ()

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.rows, self.settings = load_rows(name, request.data_dir, request.stand_ins)
        self.count, self.whole_documents = request.count(len(self.rows)), request.whole_documents
        file = resources.files("lm_eval") / "tasks" / "longbench" / f"{name}.yaml"
        definition = yaml.load(file.read_text("utf-8"), yaml.BaseLoader)
        self.template = definition["doc_to_text"]
        self.max_new_tokens = int(definition["generation_kwargs"]["max_gen_toks"])

    def default_length(self, context: int) -> int | None:
        if self.whole_documents:
            return None
        if context < self.max_new_tokens + 2:
            raise UserError(
                f"A context of {context} is too short for {self.name}'s "
                f"{self.max_new_tokens} new tokens.",
                "Give a limit with eval.lengths=.",
            )
        return context - self.max_new_tokens

    def example(self, split: Split, index: int, length: int | None) -> Example:
        row = self.rows[index]
        lead, _, tail = self.template.partition("{{context}}")
        if "answer_prefix" in row:  # NVIDIA/kvpress built the Hub's copy, with the template in it
            context, text = row["context"], row["question"] + row["answer_prefix"]
            query = row["question"].removeprefix("Question: ").strip()
        else:
            query = row["question"]
            context, text = lead + row["context"], tail.replace("{{question}}", query)
        questions = (Question(text, "", tuple(row["answers"])),)
        whole = Example(context, questions, instruction=lead, separator="", query=query, cut=False)
        return whole if length is None else self._within(whole, length)

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        return best_f1(list(example.question.answers), prediction, squads_words)

    def _within(self, example: Example, length: int) -> Example:
        """The protocol cuts the prompt's tokens. The context's text loses about the same part."""
        prompt, half = self.prompts.of(example), max(1, length // 2)
        if len(prompt) <= length:
            return example
        context, tokenizer = example.context, self.prompts.tokenizer
        starts = [*tokenizer.token_starts(context), len(context)]
        last = max(0, half - len(tokenizer.encode(example.question.text)))
        if half + last < len(starts):
            context = context[: starts[half]] + context[starts[-1 - last] :]
        tokens = (*prompt[:half], *prompt[-half:])
        return replace(example, context=context, cut=True, echoed=example.body, tokens=tokens)
