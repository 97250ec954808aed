"""scripts/gpu_report.py, on the CPU."""

import json
import os
import time
from importlib import import_module

import pytest

from proteus.ops.comba import Comba
from tests.helpers import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("gpu_report")


def test_it_reports_each_kind_of_case_and_goes_on_past_a_failure(script, tmp_path, monkeypatch):
    monkeypatch.setattr("proteus.ops.kernels._faults", {})  # earlier tests found it sound
    monkeypatch.setattr(Comba, "cpp", lambda *_, **__: 1 / 0)
    names = ["kernel/titans", "kernel/comba", "train/comba", "answer/64", "train/mone"]
    assert script.main(["--device", "cpu", "--out", str(tmp_path), "--only", *names]) == 1
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    statuses = [cases[name]["status"] for name in names]
    assert statuses == ["ok", "failed", "ok", "ok", "ok"], cases
    assert 0 < cases["kernel/titans"]["gradient_error"] < 0.03
    assert "torch takes the place of cpp" in cases["train/comba"]["note"]
    assert cases["answer/64"]["speedup"] > 0
    assert "| kernel/comba | failed |  | UserError: " in (tmp_path / "report.md").read_text()


def test_a_case_that_dies_or_hangs_costs_only_itself(script):
    cases = {"dies": lambda: os._exit(3), "works": lambda: {"x": 1}}
    assert dict(script.run_apart(cases, time.monotonic() + 120)) == {
        "dies": {"status": "failed", "note": "It died with status 3"},
        "works": {"status": "ok", "x": 1},
    }
    hangs = {"hangs": lambda: time.sleep(600)}
    assert dict(script.run_apart(hangs, time.monotonic() + 0.3))["hangs"]["status"] == "timeout"
    assert dict(script.run_apart(hangs, time.monotonic()))["hangs"]["status"] == "skipped"


def test_an_unknown_case_is_refused(script, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.main(["--device", "cpu", "--out", str(tmp_path), "--only", "train/llama"])
    assert "Choose from: kernel/titans" in capsys.readouterr().err
