"""Evicted KV caches against a slow definition, and what each baseline keeps and reuses."""

import pytest
import torch
import torch.nn.functional as F

from common.base.measure import kept_bytes, peak_bytes
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.command import cells_of
from common.eval.method import InContext
from common.tasks.example import Example, Question
from common.tasks.prompts import Prompts
from common.tasks.qa import Qa
from common.tasks.task import Request, Split
from mone import baselines, eviction
from mone.methods import FromMemory
from mone.model.backbone import attach, load_backbone
from mone.model.reader import Reader
from mone.schema.model import MemoryKeys
from tests.common.tasks.test_declining import articles
from tests.helpers import random_ids
from tests.small_models import save_model, small_tokenizer

RULES = {"streaming": eviction.streaming_scores, "keydiff": eviction.keydiff_scores}
PAGE = " ".join(f"Shed {n} holds {3 * n} rakes." for n in range(9))
QUESTIONS = [Question(text, "Answer:", ("3",)) for text in ("What is in shed 1?", "\nWhere?")]
PER_TOKEN = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, channels, bytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    shape = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 1024}
    save_model(folder, small_tokenizer("byte_level", True), **shape)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {"path": articles(tmp_path_factory.mktemp("articles") / "rows.jsonl")}


def reader_of(folder, with_memory=False, chat=False):
    torch.manual_seed(0)
    settings = MemoryKeys(segment=64, heads=2, rank=2, alpha=2)
    model = attach(load_backbone(folder), settings, with_memory).eval()
    with torch.no_grad():
        for tensor in model.trained_tensors().values():
            tensor.add_(0.3 * torch.randn_like(tensor))
    tokenizer = Tokenizer.of_model(str(folder))
    return Reader(model, Prompts(tokenizer, chat, tokenizer.start), "a fingerprint", str(folder))


class SlowCache:
    """Token by token and head by head. A key is stored unrotated, beside its position."""

    def __init__(self, backbone):
        self.backbone, self.next = backbone, 0
        self.entries = {(layer, head): [] for layer in range(2) for head in range(2)}

    def rotated(self, vector, position):
        angles = position * self.backbone.model.rotary_emb.inv_freq
        turned = torch.complex(*vector.chunk(2)) * torch.polar(torch.ones(4), angles)
        return torch.cat([turned.real, turned.imag])

    def keys(self, entries):
        return torch.stack([self.rotated(key, position) for key, _, position in entries])

    def step(self, token):
        x = self.backbone.model.embed_tokens.weight[token]
        for index, layer in enumerate(self.backbone.model.layers):
            own, normed, mixed = layer.self_attn, layer.input_layernorm(x), []
            q, k, v = (each(normed).view(-1, 8) for each in (own.q_proj, own.k_proj, own.v_proj))
            for head in range(2):
                (entries := self.entries[index, head]).append((k[head], v[head], self.next))
                keys, values = self.keys(entries), torch.stack([entry[1] for entry in entries])
                for query in q[2 * head : 2 * head + 2]:
                    scores = keys @ self.rotated(query, self.next) / 8**0.5
                    mixed.append(scores.softmax(0) @ values)
            x = x + own.o_proj(torch.cat(mixed))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        self.next += 1
        return self.backbone.lm_head(self.backbone.model.norm(x))

    def evict(self, rule, budget, renumber):
        for entries in self.entries.values():
            directions = F.normalize(self.keys(entries))
            likeness = (directions @ directions.sum(0)).tolist()
            while len(entries) > budget:
                gone = 4 if rule == "streaming" else likeness.index(max(likeness))
                del entries[gone], likeness[gone]
            if renumber:
                entries[:] = [(key, value, at) for at, (key, value, _) in enumerate(entries)]
                self.next = len(entries)


@pytest.mark.parametrize(
    ("rule", "renumber"), [("streaming", True), ("keydiff", True), ("keydiff", False)]
)
@torch.inference_mode()
def test_eviction_matches_its_definition(rule, renumber, folder):
    text, question = random_ids(38).tolist(), random_ids(1, 3, seed=1)
    slow, model = SlowCache(load_backbone(folder)), reader_of(folder).decoder.model
    for first in range(0, 38, 7):
        for token in text[first : first + 7]:
            slow.step(token)
        slow.evict(rule, 11, renumber)
    expected = torch.stack([slow.step(token) for token in question[0]])
    cache = eviction.read_within(model, text, RULES[rule], 11, 7, renumber)
    assert sum(x.keys.nbytes + x.values.nbytes for x in cache.layers) == 11 * PER_TOKEN
    actual = model(question, cache=cache, use_cache=True).logits[0]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("kind", ["Streaming", "KeyDiff", "AdaptedStreaming", "AdaptedKeyDiff"])
def test_a_budget_beyond_the_text_gives_the_answers_in_context(kind, chat, folder):
    reader, examples = reader_of(folder, chat=chat), [Example(PAGE, (q,)) for q in QUESTIONS]
    plain, adapted = (
        list(x(reader, "a").answer(examples, 6)) for x in (InContext, baselines.Adapted)
    )
    large, small = (getattr(baselines, kind)(reader, "a", n * PER_TOKEN, 1, 50) for n in (999, 9))
    assert list(large.answer(examples, 6)) == (adapted if "Adapted" in kind else plain)
    evicted = list(small.answer(examples, 6))
    assert len({str(answers) for answers in (plain, adapted, evicted)}) == 3
    assert small.serve(PAGE, 6)(QUESTIONS[0]) == evicted[0]["a"]


def test_eviction_never_sees_the_question_and_reads_a_context_once(folder, monkeypatch):
    reader, read, own = reader_of(folder), [], eviction.read_within
    monkeypatch.setattr(eviction, "read_within", lambda *a: read.append(a[1]) or own(*a))
    examples = [Example(PAGE, (Question(text, "", ()),)) for text in ("Who?", "Whose?")]
    list(baselines.KeyDiff(reader, "keydiff", 9 * PER_TOKEN, 1, 50).answer(examples, 2))
    assert read == [reader.prompts.plain(f"{PAGE}\n")]


def test_keydiff_renumbers_only_past_the_window(folder):
    method = baselines.KeyDiff(reader_of(folder), "keydiff", 9 * PER_TOKEN, 1, 512)
    assert [method.prefilled([5] * n)[0].model.first for n in (1000, 1100)] == [991, 0]


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_reading_takes_bounded_memory_and_keeps_the_stated_bytes(precision, folder):
    reader, cpu = reader_of(folder), torch.device("cpu")
    with torch.autocast("cpu", torch.bfloat16, precision == torch.bfloat16, cache_enabled=False):
        method = baselines.Streaming(reader, "streaming", 5 * PER_TOKEN, 4, block=16)
        short, long = (peak_bytes(lambda n=n: method.prefilled([5] * n), cpu) for n in (80, 160))
        kept = kept_bytes(lambda: method.prefilled([5] * 80))
        assert short == long and kept == method.state_bytes(None, 80) == 20 * PER_TOKEN
        assert method.describe()["cache_tokens"] == 20 * 4 // precision.itemsize


def test_the_default_budget_is_the_memorys_size_also_in_a_lora_run(folder):
    with_memory = reader_of(folder, with_memory=True)
    size = kept_bytes(lambda: with_memory.write(PAGE))
    assert FromMemory(with_memory, "mone").state_bytes(None, 1) == size
    for reader in (with_memory, reader_of(folder)):
        assert baselines.KeyDiff(reader, "keydiff", None, 1, 8).budget == size // PER_TOKEN
    with pytest.raises(UserError, match="holds 3 tokens"):
        baselines.KeyDiff(with_memory, "keydiff", 3 * PER_TOKEN, 1, 8)


@pytest.mark.parametrize("name", ["icl", "lora", "bm25", "mone"])
def test_a_shared_document_is_read_once_and_changes_no_answer(name, folder, data, monkeypatch):
    def build():
        reader = reader_of(folder, with_memory=name == "mone")
        if name == "bm25":
            return baselines.AdaptedBm25(reader, name, 32, [2])
        kinds = {"icl": baselines.Cached, "lora": baselines.Adapted, "mone": FromMemory}
        return kinds[name](reader, name)

    monkeypatch.setattr(Qa, "max_new_tokens", 3)
    request = Request(tasks=["qa_document"], lengths=[300], samples=6, questions_per_document=3)
    method, request.data, read = build(), data, []
    owner, step = {"bm25": (method, "_index"), "mone": (method.reader, "write_many")}.get(
        name, (method, "prefilled")
    )
    own = getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda given: read.append(given) or own(given))
    (cell,) = cells_of(Qa, method, request)
    samples = [sample for batch in ([0, 1], [2, 3], [4, 5]) for (sample,) in cell.score(batch)]
    assert len(read) == 2 and all(sample["state_bytes"] > 300 for sample in samples)

    task, fresh = Qa("qa_document", method.prompts, request), build()
    for index, sample in enumerate(samples):
        example = task.example(Split("test"), index, 300)
        (answers,) = fresh.answer([Example(example.context, example.questions)], 3)
        assert [sample["prediction"]] == list(answers.values())


def test_a_second_text_is_a_further_write(folder, monkeypatch):
    reader, asked = reader_of(folder, with_memory=True), []
    method = FromMemory(reader, "mone")
    monkeypatch.setattr(method, "_ask", lambda memories, *_: asked.extend(memories) or [""])
    list(method.answer([Example("A b.\n\nC d.", (QUESTIONS[0],), texts=("A b.", "C d."))], 1))
    expected = reader.write("C d.", reader.write("A b."))
    assert asked[0].segments == 2
    torch.testing.assert_close(asked[0].state, expected.state)
