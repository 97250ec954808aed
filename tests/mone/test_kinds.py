"""A user's own kind of memory: one class and one YAML file."""

import sys

import pytest
import torch

import mone
from common.base import plugins
from common.errors import UserError
from tests.helpers import ROOT

EXAMPLE = ("--config-dir", str(ROOT / "examples/hebbian"))


def test_it_trains_writes_and_opens_only_where_it_is_trusted(
    quick, tmp_path, mone_command, monkeypatch
):
    monkeypatch.setattr(plugins, "_trusted_folders", set())
    monkeypatch.setattr(sys, "path", [*sys.path])
    run, file = tmp_path / "run", tmp_path / "memory.safetensors"
    mone_command(*quick, *EXAMPLE, "memory=hebbian", "init.name=backbone", f"out={run}")
    reader = mone.load(run)
    memory = reader.write("The code for pear is 1234. " * 8)
    assert memory.segments > 1 and memory.state[1].matrix.shape == (1, 32, 32)
    memory.save(file)
    tokens = torch.tensor([reader.tokenizer.encode("The code for pear is")])
    ours, stored, unwritten = (
        reader.model_with(each)(tokens).logits
        for each in (memory, reader.load_memory(file), reader.unwritten())
    )
    assert torch.equal(ours, stored) and not torch.allclose(ours, unwritten)

    plugins._trusted_folders.clear()
    monkeypatch.delitem(sys.modules, "hebbian")
    with pytest.raises(UserError, match="would run its code"):
        mone.load(run)
    assert "hebbian" not in sys.modules
