import pytest
import torch

from common.errors import UserError
from common.runs.folder import RunFolder
from common.train.model import Trainable
from common.train.optimizers import build_optimizer
from tests.helpers import history, micro_model, random_ids, snapshot, train_config, weights

MUON = "optimizer.name=muon"


@pytest.mark.parametrize("name", ["comba", "titans", "transformer"])
def test_the_steps_are_those_of_torchs_two_optimizers(name):
    """Titans has weights of three dimensions, and its embedding is also the output layer here."""
    tied = [f"model.tie_word_embeddings={name == 'titans'}"]
    ours, theirs = micro_model(name, *tied), micro_model(name, *tied)
    keys = train_config("size=micro", MUON, "optimizer.weight_decay=0.3").optimizer
    hidden, outer, undecayed = [], [], []
    for key, weight in theirs.named_parameters():
        if weight.ndim != 2:
            undecayed.append(weight)
        else:
            (hidden if ".layers." in key else outer).append(weight)
    groups = [{"params": outer}, {"params": undecayed, "weight_decay": 0.0}]
    references = [
        torch.optim.Muon(hidden, lr=1e-2, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), weight_decay=0.3, fused=True),
    ]
    for model, optimizers in ((ours, [build_optimizer(keys, ours)]), (theirs, references)):
        for step in range(3):
            ids = random_ids(2, 17, seed=step)
            model.score(ids[:, :-1], ids[:, 1:]).loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_run_resumes_exactly_and_only_with_its_own_optimizer(micro, tmp_path, proteus_command):
    run, keys = tmp_path / "run", ("trainer.max_steps=8", "checkpoint.every=4")
    arguments = (*micro, "model=comba", *keys, f"out={run}")
    assert "Muon trains" in proteus_command(*arguments, MUON).err
    expected = weights(run), history(run)
    last = torch.load(run / "checkpoints/step-00000008.ckpt")["optimizer_states"][0]
    assert {group["lr"] for group in last["param_groups"]} == {expected[1][-1]["learning_rate"]}
    assert any("momentum_buffer" in state for state in last["state"].values())
    (run / "checkpoints/step-00000008.ckpt").unlink()
    RunFolder(run).update_record(status="running")

    before = snapshot(run)
    child = ("train", "optimizer.name=adamw", "trainer.accelerator=cpu", f"out={tmp_path / 'new'}")
    for refused in (arguments, (*child, f"resume_from={run}")):
        assert "optimizer.name: muon there, adamw here" in proteus_command(*refused, status=2).err
    assert snapshot(run) == before

    proteus_command(*arguments, MUON)
    torch.testing.assert_close(weights(run), expected[0], rtol=0, atol=0)
    assert history(run) == expected[1]
    assert "Muon" not in proteus_command(*child, f"init_from={run}", "trainer.max_steps=1").err


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("trainer=fsdp", "trainer=fsdp shards them"),
        ("model=hope", "proteus.hope.GatedAdamW"),
        ("trainer.precision=16-mixed", "trainer.precision"),
    ],
)
def test_muon_is_refused_where_it_cannot_work(key, cause, micro, tmp_path, proteus_command):
    assert cause in proteus_command(*micro, MUON, key, f"out={tmp_path}", status=2).err
    assert not any(tmp_path.iterdir())


def test_muon_is_refused_without_hidden_matrices(quick, tmp_path, mone_command):
    assert "are frozen" in mone_command(*quick, MUON, f"out={tmp_path}", status=2).err
    with pytest.raises(UserError, match="no hidden matrices"):
        build_optimizer(train_config("size=micro", MUON).optimizer, Trainable())
