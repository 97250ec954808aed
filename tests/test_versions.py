import tomllib

from common.base.versions import TRANSFORMERS_FLOOR
from tests.helpers import ROOT, python

PROGRAM = """
import mone.ops, proteus.ops, proteus.cli, mone.cli
for use in ("proteus.load", "mone.load"):
    try:
        eval(use)
    except ValueError as error:
        print(error)
print(proteus.cli.main(["train"]), mone.cli.main(["eval", "run=a"]))
"""


def test_an_older_transformers_is_refused_by_name_and_the_ops_still_import(tmp_path):
    (tmp_path / "transformers.py").write_text("__version__ = '5.17.0'")
    result = python("-c", PROGRAM, cwd=tmp_path)
    cause = "transformers 5.17.0 is installed, and 5.27 or later is needed."
    assert result.stdout.count(cause) == result.stderr.count(cause) == 2
    assert result.stdout.endswith("2 2\n")


def test_the_floor_is_the_packages_own():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "transformers>={}.{},<6".format(*TRANSFORMERS_FLOOR) in needs
