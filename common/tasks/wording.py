"""The sentences of the tasks.

`ruler` is the benchmark's own wording (Hsieh et al., arXiv 2404.06654; Apache-2.0), which is part
of its definition. `short` and `bare` are for small runs.
"""

from typing import NamedTuple


class Wording(NamedTuple):
    needle_instruction: str
    needle: str
    needle_question: str
    needle_prefix: str
    words_instruction: str
    words_question: str
    words_prefix: str


WORDINGS = {
    "ruler": Wording(
        "A special magic number is hidden within the following text. Make sure to memorize it. "
        "I will quiz you about the number afterwards.\n",
        "One of the special magic numbers for {key} is: {value}.",
        "What is the special magic number for {key} mentioned in the provided text?",
        "The special magic number for {key} mentioned in the provided text is",
        "Read the following coded text and track the frequency of each coded word. Find the three "
        "most frequently appeared coded words. ",
        "Question: Do not provide any explanation. Please ignore the dots '....'. What are the "
        "three most frequently appeared words in the above coded text?",
        "Answer: According to the coded text above, the three most frequently appeared words are:",
    ),
    "short": Wording(
        "", "The code for {key} is {value}.", "The code for {key} is", "", "", "Top words:", ""
    ),
    # Many tokens lie between a key and its value, and the question shares few words with them.
    "distant": Wording(
        "Keep every passcode in mind.\n",
        "Somebody told me that the door to {key}, which has been locked for a very long time, "
        "opens with {value}.",
        "Which passcode belongs to {key}?",
        "It is",
        "",
        "Top words:",
        "",
    ),
    "bare": Wording("", "{key} {value}", "find {key}", "", "", "top words", ""),
}

# What differs where a question has several answers.
PLURALS = {
    "ruler": {
        "needle_instruction": "Some special magic numbers are hidden within the following text. "
        "Make sure to memorize it. I will quiz you about the numbers afterwards.\n",
        "needle_question": "What are all the special magic numbers for {key} mentioned in the "
        "provided text?",
        "needle_prefix": "The special magic numbers for {key} mentioned in the provided text are",
    },
    "short": {"needle_question": "The codes for {key} are"},
    "distant": {"needle_question": "Which passcodes belong to {key}?", "needle_prefix": "They are"},
    "bare": {},
}

NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."


def needle_wording(name: str, plural: bool, uuids: bool) -> Wording:
    wording = WORDINGS[name]._replace(**PLURALS[name] if plural else {})
    return Wording(*(text.replace("number", "uuid") for text in wording)) if uuids else wording
