"""Every public name that the first release defined still imports from where it was."""

import json
from importlib import import_module

from tests.helpers import FIXTURES


def test_each_imports():
    missing = []
    for name, offered in json.loads((FIXTURES / "released_names.json").read_text()).items():
        module = import_module(name)
        missing += [f"{name}.{each}" for each in offered.split() if not hasattr(module, each)]
    assert not missing
