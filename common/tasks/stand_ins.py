"""Made-up rows with each benchmark's columns, to run a pipeline with no download.

Their scores say nothing about the benchmark, and every result from them is marked.
"""

import random

from common.config.values import Values
from common.tasks.words import filler_words, key_words

ROWS = 32


def stand_in_rows(task: str) -> list[Values]:
    return [_row(task, random.Random(f"{task}/{index}")) for index in range(ROWS)]


def _row(task: str, generator: random.Random) -> Values:
    key, *words = generator.sample(key_words(), 5)
    right = generator.randrange({"hellaswag": 4, "social_iqa": 3}.get(task, 2))
    value, fact = words[right], f"The {key} holds a {words[right]}."
    question = f"What does the {key} hold?"
    sentences = [
        "A {} lies by the {}.".format(*generator.sample(filler_words(), 2)) for _ in range(40)
    ]
    sentences.insert(generator.randrange(len(sentences)), fact)
    document = " ".join(sentences)
    match task:
        case "wikitext":
            return {"page": " ".join(sentences[:8])}
        case "lambada_openai":
            return {"text": f"{fact} It holds a {value}"}
        case "piqa":
            return {"goal": fact, "sol1": words[0], "sol2": words[1], "label": right}
        case "hellaswag":
            start = {"activity_label": key, "ctx_a": fact, "ctx_b": "it holds a"}
            return start | {"endings": words, "label": right}
        case "winogrande":
            options = {"option1": words[0], "option2": words[1], "answer": right + 1}
            return options | {"sentence": f"{fact} The _ is inside."}
        case "arc_easy" | "arc_challenge":
            choices = {"text": words, "label": list("ABCD")}
            return {"question": f"{fact} {question}", "choices": choices, "answerKey": "AB"[right]}
        case "social_iqa":
            answers = {f"answer{letter}": word for letter, word in zip("ABC", words, strict=False)}
            return answers | {"context": fact, "question": question, "label": right + 1}
        case "boolq":
            return {"passage": fact, "question": f"does it hold a {words[1]}", "label": right}
        case "swde" | "squad_completion" | "fda":
            return {"text": f"{document} The {key} holds a", "value": value}
        case _:
            return {"context": document, "question": question, "answers": [value]}
