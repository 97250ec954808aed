import os
import subprocess
import sysconfig

import pytest

from tests.helpers import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_commands_work_outside_the_checkout(source, tmp_path):
    """The new environment borrows this one's libraries, and nothing of the checkout."""
    python("-m", "venv", "--without-pip", tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    what = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (what,) = tmp_path.glob("*.whl")
    pip = ("-m", "pip", "--python", tmp_path / "venv/bin/python")
    python(*pip, "install", "--no-deps", "--ignore-installed", what)

    def run(program, *arguments):
        command, plain = (
            [tmp_path / "venv/bin" / program, *arguments],
            os.environ | {"PYTHONPATH": ""},
        )
        result = subprocess.run(command, cwd=tmp_path, env=plain, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert str(packages) in run("python", "-c", "import common; print(common.__file__)")
    run("proteus", "train", "size=micro", "out=p")
    run("mone", "train", "recipe=tiny", "backbone.steps=2", "trainer.max_steps=2", "out=m")
    for program, out in (("proteus", "p"), ("mone", "m")):
        run(program, "eval", f"run={out}", "eval.samples=2")
        run(program, "report", out)
        assert (tmp_path / out / "report/scores.csv").exists()
    run("mone", "reproduce", "table2", "scale=smoke", "out=t")
    assert "786.33" in (tmp_path / "t/report/report.md").read_text()
