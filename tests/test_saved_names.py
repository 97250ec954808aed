"""A name in a saved file imports nothing new, unless the user opts in."""

import importlib
import json
import shutil
import sys

import pytest
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

import proteus
from common.base import plugins
from common.errors import UserError
from tests.helpers import FIXTURES, composer

CODE = """
from common.base.schedule import uniform
from proteus.layers.rules import TitansMixer as Mixer
"""


@pytest.fixture
def download(tmp_path, monkeypatch):
    """An importable package `theirs`, as beside a notebook."""
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/code.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_trusted_folders", set())
    yield tmp_path / "theirs"
    for name in ("theirs", "theirs.code"):
        sys.modules.pop(name, None)


@pytest.fixture(params=["mixer", "schedule"])
def folder(request, download, finished_run):
    shutil.copytree(finished_run / "model", download, dirs_exist_ok=True)
    config = json.loads((download / "config.json").read_text())
    if request.param == "mixer":
        config["mixer"] = "theirs.code.Mixer"
    else:
        config["schedule"]["name"] = "theirs.code:uniform"
    (download / "config.json").write_text(json.dumps(config))
    return download


def test_no_way_of_loading_a_model_runs_its_folders_code(folder, proteus_command):
    from_file = proteus.ProteusConfig.from_json_file
    for load in (
        lambda: AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False),
        lambda: AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)),
        lambda: proteus.ProteusModel(from_file(folder / "config.json")),
        lambda: proteus.load(folder),
    ):
        with pytest.raises(UserError, match="trust_remote_code=True"):
            load()
    other = ("--config-dir", FIXTURES)
    result = proteus_command("generate", f"run={folder}", "prompt=a", *other, status=2)
    assert "--config-dir" in result.err and "theirs" not in sys.modules


@pytest.mark.parametrize("way", ["flag", "import", "folder"])
def test_each_way_of_opting_in_loads_it(folder, way, proteus_command):
    if way == "flag":
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).stretch_horizon(99)
    elif way == "import":
        importlib.import_module("theirs.code")
        proteus.load(folder)
    else:
        arguments = (f"run={folder}", "prompt=a", "max_new_tokens=1")
        proteus_command("generate", *arguments, "--config-dir", folder.parent)
    assert "theirs.code" in sys.modules


def test_a_name_that_the_user_types_is_imported(download, finished_run):
    AutoModelForCausalLM.from_pretrained(finished_run / "model", mixer="theirs.code.Mixer")
    assert "theirs.code" in sys.modules


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("proteus", k) for k in ("model.mixer", "schedule.name", "optimizer._target_")),
        *(("mone", k) for k in ("data._target_", "method._target_")),
    ],
)
def test_a_saved_config_names_only_what_the_user_types_or_lists(name, key, download, tmp_path):
    config = yaml.safe_load((FIXTURES / f"v1/{name}_run/config.yaml").read_text())
    section, leaf = key.split(".")
    config[section][leaf] = "theirs.code.Mixer"
    (saved := download / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(UserError, match=f"{key} theirs.code.Mixer"):
        composer(name, saved=str(saved)).compose()
    assert composer(name, saved=str(saved)).compose([f"{key}=theirs.code.Mixer"])
    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/model/installed.yaml").write_text("mixer: theirs.code.Mixer")
    assert composer(name, str(tmp_path / "mine"), str(saved)).compose()
