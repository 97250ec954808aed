"""Examples, fingerprints, losses, predictions and the settings of rows stay as they were.

The values were taken when MoNe still had a scoring loop and a decoder of its own.
"""

import json

import pytest

from common.runs import upgrade
from mone.tiny.pretraining import pretrained_folder
from mone.training.building import load_tokenizer
from tests import pinned
from tests.helpers import FIXTURES, composer

EXPECTED = json.loads((FIXTURES / "pinned.json").read_text())


def upgraded(scored):
    """Return the pinned rows under today's names."""
    rows = {
        key: upgrade.result(row | {"settings": row["settings"] | {"identity": ""}})
        for key, row in scored.items()
    }
    return without_identity(rows)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return pinned.make_inputs(tmp_path_factory.mktemp("pinned"))


def without_identity(scored):
    """It hashes a config with all of its defaults, which change with transformers."""
    for row in scored.values():
        del row["settings"]["identity"]
    return scored


@pytest.mark.parametrize("name", pinned.EVALUATIONS)
def test_an_evaluation(name, inputs, tmp_path):
    found = without_identity(pinned.evaluated(name, inputs, tmp_path))
    assert found == upgraded(EXPECTED["evaluations"][name])


@pytest.mark.parametrize("name", pinned.TRAININGS)
def test_a_training(name, inputs, tmp_path):
    expected = EXPECTED["trainings"][name]
    losses = pytest.approx(expected["losses"], rel=1e-4)
    found = pinned.trained(name, inputs, tmp_path)
    without_identity(found["scored"])
    names = {"targets": [upgrade.NAMES[target] for target in expected["targets"]]}
    assert found == expected | names | {"losses": losses, "scored": upgraded(expected["scored"])}


def test_the_tiny_backbone_is_found_where_the_first_release_cached_it():
    config = composer("mone").load(["recipe=tiny"])
    folder = pretrained_folder(config, load_tokenizer(config))
    assert folder.parent.name == "77bc5fd4ff6fa8723b5931ce0573b8da"
