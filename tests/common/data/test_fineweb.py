import json
import os
import shutil

import pytest

from common.runs.folder import RunFolder
from tests.fake_hub import fake_hub
from tests.helpers import history, python

# 12,800 tokens, of which one file holds about 9,000.
TRAIN = ("train", "size=micro", "model=comba", "data=fineweb", "trainer.max_steps=50")
TRAIN += ("data.validation_share=0.1", "trainer.accelerator=cpu")


def with_hub(address, tmp_path, *arguments, status=0):
    hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    return python("-m", "proteus", *arguments, status=status, env=os.environ | hub)


def test_the_hub_gives_the_run_of_a_folder_and_sends_only_what_is_needed(
    fineweb, tmp_path, proteus_command
):
    cache = f"data.cache_dir={tmp_path / 'cache'}"
    proteus_command(*TRAIN, f"data.path={fineweb}", f"out={tmp_path / 'folder'}")
    with fake_hub(fineweb) as (address, sent):
        with_hub(address, tmp_path, *TRAIN, cache, f"out={tmp_path / 'hub'}")
    assert sent == ["sample/100BT/000_00000.parquet", "sample/100BT/000_00001.parquet"]
    with_hub(address, tmp_path, *TRAIN, cache, f"out={tmp_path / 'offline'}")
    runs = [tmp_path / name for name in ("folder", "hub", "offline")]
    assert len({(run / "model/model.safetensors").read_bytes() for run in runs}) == 1
    assert (
        len({json.loads((run / "run.json").read_text())["data_fingerprint"] for run in runs}) == 1
    )


@pytest.mark.slow
def test_what_the_hub_refuses_or_cannot_send_exits_2(fineweb, tmp_path):
    arguments = (*TRAIN, f"data.cache_dir={tmp_path / 'cache'}", f"out={tmp_path / 'run'}")
    with fake_hub(fineweb) as (address, _):
        gated = with_hub(address, tmp_path, *arguments, "tokenizer=llama2", status=2)
        absent = with_hub(address, tmp_path, *arguments, "data.subset=sample-1BT", status=2)
    no_network = with_hub(address, tmp_path, *arguments, status=2)
    assert all(word in gated.stderr for word in ("is gated", "hf auth login", "tokenizer.name="))
    assert "the Hub has no sample/1BT" in absent.stderr
    assert "Check the network" in no_network.stderr and "Traceback" not in no_network.stderr
    assert not (tmp_path / "run").exists()


def test_nested_subsets_are_not_read_together(fineweb, tmp_path, proteus_command):
    shutil.copytree(fineweb / "sample/100BT", fineweb / "sample/10BT")
    (fineweb / "sample/100BT").rename(fineweb / "sample/350BT")
    arguments = (*TRAIN, f"data.path={fineweb}", f"out={tmp_path / 'run'}")
    assert "data.subset=" in proteus_command(*arguments, status=2).err
    proteus_command(*arguments, "data.subset=sample-10BT")


def test_a_branch_that_needs_more_shards_is_the_run_that_was_planned_so(
    fineweb, tmp_path, proteus_command
):
    keys = (*TRAIN, f"data.path={fineweb}", "optimizer.schedule=wsd", "optimizer.warmup_steps=2")
    short, branch, planned = (tmp_path / name for name in ("short", "branch", "planned"))
    proteus_command(*keys, "trainer.max_steps=20", "checkpoint.keep_every=10", f"out={short}")
    proteus_command(*keys, f"resume_from={short}/checkpoints/step-00000010.ckpt", f"out={branch}")
    proteus_command(*keys, f"out={planned}")
    assert len({RunFolder(run).record()["data_fingerprint"] for run in (short, branch)}) == 2
    assert history(branch) == history(planned)
