"""Every shipped recipe starts well on a pretrained backbone, at its real width and wording."""

import pytest
import torch
import torch.nn.functional as F

from common.base.loss import IGNORED
from common.config.catalog import CONFIGS
from common.data.batches import Batches
from common.tasks.building import build_task_source
from common.train.runaway import SUSPECT
from mone.training.init import layers
from mone.verbs.train import Hooks
from tests.common.tasks.test_held_out import MARK, PARAGRAPHS, save_rows
from tests.helpers import SMOLLM2, composer, downloaded
from tests.small_models import save_model, small_tokenizer
from tests.test_doc_commands import questions

RECIPES = sorted(path.stem for path in (CONFIGS / "mone/recipe").glob("*.yaml"))
# The tiny backbone is trained by test_learning.py, and the paper's recipe has its own test below.
# On this backbone, `calibrated` is `cpu-ruler-aided`.
ELSEWHERE = ("paper", "demo", "tiny", "tiny-paper", "calibrated")
OTHERS = [name for name in RECIPES if name not in ELSEWHERE]
pytestmark = pytest.mark.usefixtures("loops_products")


def started(tmp_path, backbone, *keys):
    """Return the model before its first update, its first three examples and its source."""
    keys += (f"backbone.name={backbone}", f"out={tmp_path / 'run'}", "trainer.accelerator=cpu")
    config = composer("mone").load([*keys, "trainer.enable_progress_bar=0"])
    hooks, source = Hooks(config), build_task_source(config.data)
    fingerprint = source.prepare(tokenizer := hooks.load_tokenizer(), 0)
    torch.manual_seed(0)
    hooks.initialize(model := hooks.build_model(tokenizer), source, fingerprint)
    batches = Batches(source, seed=0, batch_size=1, micro_batch_limit=1)
    return model, list(batches.training(range(3))), source


def first_step(trainable, batch):
    """Return the loss, the bare backbone's, and the gradient's norm."""
    targets = (batch.targets != IGNORED).sum()
    with torch.no_grad():
        logits = trainable.model.backbone(batch.input_ids).logits
    loss = trainable.score(*batch.tensors).loss / targets
    loss.backward()
    gradients = [x.grad for x in trainable.parameters() if x.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    trainable.zero_grad()
    return loss.item(), F.cross_entropy(logits[0], batch.targets[0]).item(), norm.item()


def largest_share(weights):
    """The fraction of a matrix's squared norm that lies in its first singular direction."""
    energy = torch.linalg.svdvals(weights).square()
    return (energy[..., 0] / energy.sum(-1)).max().item()


@pytest.mark.first
@pytest.mark.parametrize(
    "backbone", [SMOLLM2, pytest.param(SMOLLM2.replace("135", "360"), marks=pytest.mark.slow)]
)
def test_the_default_recipe_leaves_the_backbone_undisturbed(backbone, tmp_path):
    lengths = ("data.context=2048", "data.min_context=2048", "data.haystack=manual")
    trainable, (needle, _, words), source = started(tmp_path, downloaded(backbone), *lengths)
    model = trainable.model
    assert len(model.memories) == len(model.backbone.model.layers)
    trainable.activation_checkpointing_enable()  # as the recipe does
    for batch in (needle, words):  # FWE repeats a few tokens, whose writes pile up
        loss, bare, norm = first_step(trainable, batch)
        print(f"first loss {loss:.2f}, bare {bare:.2f}, gradient norm {norm:.0f}")
        assert abs(loss - bare) < 0.5 and 0 < norm < 100

    contexts = [source.validation_sample(index).context for index in (0, 1, 3)]
    text = torch.cat([torch.tensor(context) for context in contexts])[None]
    written, unrelated = text[:, : 8 * 512], text[:, -512:]

    def prose_loss(state):
        logits = model.backbone.lm_head(model.hidden_states(unrelated, state))
        return F.cross_entropy(logits[0, :-1], unrelated[0, 1:])

    def sink_norms(state):
        """A text's first token gets a huge activation, on which all later attention relies."""
        firsts, start = written.unique()[:200, None], torch.zeros(1, 1).long()
        return model.run_layers(firsts, start, model.attachments(state), 12)[12].norm(dim=-1)

    with torch.no_grad():
        state = model.write(model.unwritten(), written)
        share = max(largest_share(fast.weights) for fast in state.values())
        harm = prose_loss(state) - prose_loss(None)
        print(f"largest direction {share:.2f}, loss on prose {harm:+.2f}")
        assert share < 0.5 and harm < 0.5
        assert (sink_norms(state) < sink_norms(None) / 2).float().mean() < 0.02
        for memory in model.memories.values():  # the control: entries whose keys are about zero
            memory.entries.up["k_proj"].weight.zero_()
        assert prose_loss(state) > prose_loss(None) + 0.5


@pytest.mark.parametrize("recipe", OTHERS)
def test_a_recipe_starts(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "TOKENS", 2048)
    (rows := tmp_path / "questions.jsonl").write_text("".join(questions(400)))
    data = f"data.path={rows}" if "squad" in recipe else "data.haystack=manual"
    keys = (f"recipe={recipe}", data, "init.samples=4", "data.questions=1")
    trainable, (batch, *_), _ = started(tmp_path, downloaded(SMOLLM2), *keys)
    loss, bare, norm = first_step(trainable.eval(), batch)
    assert 0 < norm < SUSPECT
    init = trainable.config.init.name
    if init == "fitted":  # it has already learned from answers
        assert loss < bare
    elif init != "calibrated" and not trainable.model.slots:  # these two replace the predictions
        assert abs(loss - bare) < 0.5


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("rate", "is_kept"), [(None, True), (30, False)])
def test_the_first_of_eight_segments_is_still_in_the_memory(kind, rate, is_kept, tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 2}
    save_model(tmp_path, small_tokenizer("byte_level", False), kind, **shape)
    keys = ("data.haystack=manual", "data.context=1024", "memory.segment=16", "memory.heads=1")
    keys += (f"init.rate={rate}",) if rate else ()
    trainable, (batch, *_), _ = started(tmp_path, tmp_path, *keys)
    model, text = trainable.model, batch.context[:, : 8 * 16]
    other = torch.cat([batch.context[:, -16:], text[:, 16:]], 1)

    @torch.no_grad()
    def trace(tokens):
        """How much the first segment's text shows in the first layer's W_out."""
        one, two = (model.write(model.unwritten(), x[:, :tokens]) for x in (text, other))
        return (one[0].weights - two[0].weights)[0, :, 2].norm()

    assert bool(trace(8 * 16) > 0.9 * trace(16)) == is_kept


def test_the_initialization_sees_no_text_that_another_part_holds_out(tmp_path, monkeypatch):
    save_model(tmp_path, small_tokenizer("byte_level", False))
    rows = save_rows(tmp_path / "rows.jsonl", PARAGRAPHS)
    held = save_rows(tmp_path / "held.jsonl", PARAGRAPHS[:20])
    parts = ("+data@data.sources.a=qa", "+data@data.sources.b=qa", "data.context=1024")
    paths = (f"data.sources.{name}.path={rows}" for name in "ab")
    seen = set()

    def note(model, examples, *_):
        decode = examples.source.prompts.tokenizer.decode
        for index in range(60):
            seen.update(MARK.findall(decode(examples[index].context.tolist())))

    monkeypatch.setattr("mone.training.init.initialize.start_from_backbone", note)
    started(
        tmp_path, tmp_path, "data=mix", *parts, *paths, f"data.sources.b.validation_path={held}"
    )
    assert seen and not seen & set(MARK.findall("".join(PARAGRAPHS[:20])))
