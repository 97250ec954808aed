"""Every model, with every schedule, under transformers' arguments and tools.

A Llama takes the same tests, which shows that they ask for transformers' conventions.
"""

import copy
from functools import cache

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils import parameters_to_vector
from transformers import AutoModel, AutoModelForCausalLM, DataCollatorWithFlattening, DynamicCache

from common.config.catalog import CONFIGS
from common.errors import UserError
from proteus.layers.block import MIXERS
from tests.helpers import MODELS, micro_model, random_ids

SCHEDULES = sorted(path.stem for path in (CONFIGS / "proteus/schedule").glob("*.yaml"))
REFUSED = {("hope", "learned"), *(("transformer", s) for s in SCHEDULES if s != "uniform")}
# The mixers that no YAML file names.
OTHER_MIXERS = {"titans_v1": ("titans", "model.mixer=titans_v1")}
OTHER_MIXERS |= {"window": ("transformer", "model.mixer=window")}
NAMES = [name for name in (*MODELS, *OTHER_MIXERS) if name not in ("titans_mag", "window")]
IMPORTED = ("fla_deltanet", "fla_gated_deltanet", "fla_comba")
OTHER_MIXERS |= {name: ("comba", f"model.mixer={name}") for name in IMPORTED}
ALL = [f"{m}-{s}" for m in NAMES for s in SCHEDULES if (m, s) not in REFUSED]
ALL += ["titans_mag-learned", "fla_comba-learned"]
# A mixer meets a schedule in its forward pass. The slower tools get each of both once.
EACH = [f"{name}-uniform" for name in NAMES if name not in ("swla", "retnet", "deltanet")]
EACH += ["swla-learned", "retnet-power", "deltanet-constant", "titans-learned"]
EACH += [
    pytest.param(f"{name}-uniform", marks=pytest.mark.slow)
    for name in ("titans_mag", "window", *IMPORTED)
]
IDS = random_ids(2, 24)  # the second and third blocks open at 11 and 21
GREEDY = {"max_new_tokens": 3, "eos_token_id": None, "pad_token_id": 0}

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@cache
def built(case):
    if case == "llama":
        torch.manual_seed(0)
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=257, num_hidden_layers=2, **shape)
        return transformers.LlamaForCausalLM(config).eval()
    name, schedule = case.split("-")
    return micro_model(*OTHER_MIXERS.get(name, [name]), f"schedule={schedule}", "kernel=torch")


@pytest.fixture
def model(request):
    return copy.deepcopy(built(request.param))


def models(cases):
    return pytest.mark.parametrize("model", cases, indirect=True)


every_pair = models(["llama", *ALL])
every_model = models(["llama", *EACH])
one_model = models(["llama", "comba-uniform"])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return parameters_to_vector(p.grad for p in model.parameters())


def test_every_mixer_takes_these_tests():
    cases = (case if isinstance(case, str) else case.values[0] for case in EACH)
    assert {built(case).config.mixer for case in cases} == MIXERS.keys()


@every_pair
def test_packed_samples_get_the_logits_and_gradients_that_they_get_alone(model):
    samples = [IDS[0, :22], IDS[1, :3], IDS[1, 3:6]]
    batch = DataCollatorWithFlattening()([{"input_ids": sample} for sample in samples])
    packed = model.train()(**batch, use_cache=False)
    alone = [model(s[None], labels=s[None], num_items_in_batch=25) for s in samples]
    assert_close(packed.logits, torch.cat([output.logits for output in alone], 1))
    assert_close(gradient(model, packed.loss), gradient(model, sum(o.loss for o in alone)))


@every_pair
@torch.no_grad()
def test_a_cache_goes_on_under_either_name_and_by_rows(model):
    whole = model(IDS, past_key_values=None).logits
    cache = model(IDS[:, :9]).past_key_values
    assert_close(model(IDS[:, 9:12], past_key_values=cache).logits, whole[:, 9:12])
    cache = copy.deepcopy(cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    assert cache.get_seq_length() == 12
    assert_close(model(IDS[:, 12:].flip(0), cache=cache).logits, whole[:, 12:].flip(0))


@every_pair
@torch.no_grad()
def test_offloaded_layers_change_nothing(model, tmp_path):
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
    places |= {"lm_head": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    assert any(parameter.is_meta for parameter in loaded.parameters())
    first = loaded(IDS[:, :22])
    second = loaded(IDS[:, 22:], cache=first.cache)
    assert_close(torch.cat([first.logits, second.logits], 1), model(IDS).logits)


@every_model
def test_the_trainer_accumulates_to_the_step_of_the_whole_batch(model, tmp_path):
    rows = [{"input_ids": IDS[0, :4].tolist()}, {"input_ids": IDS[1].tolist()}]
    batch = DataCollatorWithFlattening()(rows)
    loss = model.train()(**batch, use_cache=False).loss
    expected = parameters_to_vector(model.parameters()) - gradient(model, loss)
    model.zero_grad()
    settings = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, DataCollatorWithFlattening(), rows)
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    assert_close(parameters_to_vector(model.parameters()), expected)
    assert trainer.predict(rows).predictions.shape == (1, 28, 257)


@every_model
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient(model, reentrant):
    batch = {"input_ids": IDS[:1], "labels": IDS[:1], "position_ids": torch.arange(24)[None] % 12}
    expected = gradient(model, model.train()(**batch, use_cache=False).loss)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradient(model, model(**batch).loss), expected)
    assert model(IDS[:, :2]).cache is None


@every_model
def test_lora_trains_generates_saves_and_merges(model, tmp_path):
    plain, settings = copy.deepcopy(model), {"task_type": "CAUSAL_LM", "init_lora_weights": False}
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings))
    tuned(IDS, labels=IDS).loss.backward()
    assert all(p.grad.any() for p in tuned.parameters() if p.requires_grad)
    with torch.no_grad():
        logits, tokens = tuned(IDS).logits, tuned.generate(IDS, **GREEDY)
        assert not torch.allclose(logits, plain(IDS).logits, atol=1e-2)
        tuned.save_pretrained(tmp_path, save_embedding_layers=False)
        merged = peft.PeftModel.from_pretrained(plain, tmp_path).merge_and_unload()
        assert_close(merged(IDS).logits, logits)
        assert torch.equal(merged.generate(IDS, **GREEDY), tokens)


@every_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_train_and_decode(model, dtype):
    exact = model(IDS, labels=IDS).loss.item()
    output = model.to(dtype)(IDS, labels=IDS)
    assert output.loss.item() == pytest.approx(exact, rel=0.01)
    assert model(IDS[:, :1], cache=output.cache).logits.dtype == dtype
    assert gradient(model, model.train()(IDS, labels=IDS).loss).isfinite().all()


@every_model
def test_the_modes_of_generate_agree(model):
    mask = torch.ones_like(IDS)
    mask[0, :5] = 0
    options = GREEDY | {"attention_mask": mask}
    expected = model.generate(IDS, use_cache=False, **options)
    for mode in ({}, {"prefill_chunk_size": 16}, {"do_sample": True, "top_k": 1}):
        assert torch.equal(model.generate(IDS, **options, **mode), expected)
    embedded = model.generate(inputs_embeds=model.get_input_embeddings()(IDS), **options)
    assert torch.equal(embedded, expected[:, -3:])
    beams = options | {"num_beams": 2, "num_return_sequences": 2}
    assert torch.equal(model.generate(IDS, **beams), model.generate(IDS, use_cache=False, **beams))


@one_model
@pytest.mark.parametrize("lora", [False, True])
def test_label_smoothing_scores_the_next_token(model, lora, tmp_path):
    plain = model(IDS, labels=IDS)
    expected = 0.9 * plain.loss - 0.1 * plain.logits[:, :-1].log_softmax(-1).mean()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    settings = transformers.TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True)
    batch = {"input_ids": IDS, "labels": IDS}
    assert_close(transformers.Trainer(model, settings).compute_loss(model, batch), expected)


@one_model
def test_only_the_main_process_saves(model, tmp_path):
    model.save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())


@one_model
def test_ids_beside_embeddings_are_refused(model):
    with pytest.raises(ValueError, match="exactly one"):
        model(IDS, inputs_embeds=model.get_input_embeddings()(IDS))


@one_model
def test_prompt_tuning_puts_its_embeddings_first(model):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned = peft.get_peft_model(model, settings)
    embedded = torch.cat([tuned.get_prompt(2), model.get_input_embeddings()(IDS)], 1)
    actual = tuned(IDS, attention_mask=torch.ones_like(IDS)).logits
    assert_close(actual, model(inputs_embeds=embedded).logits)


@one_model
def test_flags_come_from_the_call_or_else_from_the_config(model, tmp_path):
    model.save_pretrained(tmp_path)
    flags = {"use_cache": False, "output_hidden_states": True, "return_dict": False}
    for kind in (AutoModel, AutoModelForCausalLM):
        loaded = kind.from_pretrained(tmp_path, use_cache=False, output_hidden_states=True)
        output = loaded(IDS)
        assert output.cache is None and len(output.hidden_states) == 3
        output = loaded(IDS, use_cache=True, output_hidden_states=False)
        assert output.cache.get_seq_length() == 24 and output.hidden_states is None
    logits, hidden = model(IDS, **flags)
    assert_close(model.lm_head(hidden[-1]), logits)
    chosen = model(IDS, output_hidden_states=[0, -1]).hidden_states
    assert chosen[1] is None
    assert_close(chosen[::2], hidden[::2])
    assert model.config.num_attention_heads == 2


@one_model
def test_the_keywords_of_the_logits_and_the_loss(model):
    logits, some = model(IDS, token_type_ids=IDS * 0).logits, torch.tensor([1, 20])
    assert_close(model(IDS, logits_to_keep=some).logits, logits[:, some])
    assert_close(model(IDS, logits_to_keep=2).logits, logits[:, -2:])
    loss = model(IDS, labels=IDS, shift_labels=IDS, num_items_in_batch=7).loss
    assert_close(loss, F.cross_entropy(logits.flatten(0, 1), IDS.flatten(), reduction="sum") / 7)


@one_model
@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings_train_and_reload(model, tied, tmp_path):
    model.config.tie_word_embeddings = tied
    model.tie_weights()
    before = model(IDS).logits
    model.resize_token_embeddings(260, mean_resizing=tied)
    assert_close(model(IDS).logits[..., :257], before)
    model.save_pretrained(tmp_path)
    loaded, new = AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([[1, 259, 258]])
    assert_close(loaded(new, labels=new).loss, model(new, labels=new).loss)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied


# Where a Llama's behaviour depends on its attention kernel, or cannot be ours.


@models(["titans-learned", "transformer-uniform"])
@torch.no_grad()
def test_packing_is_found_by_each_of_the_collators_marks_and_beside_padding(model):
    samples = [IDS[0, :13], IDS[1, :12]]
    expected = torch.cat([model(sample[None]).logits for sample in samples], 1)
    rows = [{"input_ids": sample} for sample in samples]
    for mark in ("return_position_ids", "return_seq_idx", "return_flash_attn_kwargs"):
        collator = DataCollatorWithFlattening(**{"return_position_ids": False, mark: True})
        assert_close(model(**collator(rows)).logits, expected)
    packed = DataCollatorWithFlattening(position_ids_start=2)(rows)
    packed["attention_mask"] = torch.ones(1, 25)
    padded = {k: torch.cat([F.pad(v, (3, 0)), F.pad(v, (0, 3))]) for k, v in packed.items()}
    logits = model(**padded).logits
    assert_close(torch.stack([logits[0, 3:], logits[1, :-3]]), expected.expand(2, -1, -1))


@models(["comba-uniform"])
def test_the_position_ids_of_a_right_padded_prompt_are_no_packing(model):
    mask = (torch.arange(24) < torch.tensor([[15], [24]])).long()
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    cached, plain = (
        model.generate(IDS, attention_mask=mask, use_cache=flag, **options).logits[1:]
        for flag in (True, False)
    )
    assert_close(plain, cached)


@models(["comba-uniform"])
def test_a_tuple_holds_a_cache_only_if_it_is_asked_for(model):
    model.config.return_dict = False
    assert [len(model(IDS)), len(model.model(IDS)), len(model(IDS, use_cache=True))] == [1, 1, 2]
    assert model.score(IDS, IDS).loss > 0


@models(["comba-uniform"])
def test_what_cannot_be_honoured_is_refused(model):
    warm, packing = model(IDS).cache, torch.arange(24)[None] % 12
    for arguments, message in (
        ({"cache": DynamicCache()}, "ProteusCache"),
        ({"attention_mask": torch.ones(2, 1, 24, 24)}, "position_ids"),
        ({"position_ids": packing[:, :5]}, "one per token"),
        ({"position_ids": packing, "cache": warm}, "Packed samples"),
        ({"is_causal": False}, "causal"),
        ({"output_attentions": True}, "attention weights"),
    ):
        with pytest.raises(UserError, match=message):
            model(IDS, **arguments)
    with pytest.raises(UserError, match="Assisted decoding"):
        model.generate(IDS[:1], prompt_lookup_num_tokens=2, **GREEDY)
    with pytest.raises(UserError, match="rolled back"):
        warm.crop(-1)


@models(["comba-uniform"])
def test_lm_eval_scores_an_answer_that_is_longer_than_the_training_context(model, finished_run):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer = transformers.AutoTokenizer.from_pretrained(finished_run / "model")
    question, answer = "How?", " Like this." * 8
    request = Instance("loglikelihood", {}, (question, answer), 0)
    ((actual, _),) = HFLM(model, backend="causal", tokenizer=tokenizer).loglikelihood([request])
    ids = torch.tensor([list((question + answer).encode())])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(question), -100)
    assert len(answer) > model.config.max_position_embeddings
    assert actual == pytest.approx(-model(ids, labels=labels).loss.item() * len(answer), rel=1e-4)
