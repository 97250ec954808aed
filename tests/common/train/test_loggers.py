"""`wandb.init` is replaced or offline throughout, so that nothing is sent."""

import os
import signal
import time
from unittest.mock import Mock

import psutil
import pytest

from common.config.training import Wandb
from common.runs.folder import RunFolder
from common.train.loggers import build_loggers, close_loggers
from tests.forking import finish, start
from tests.helpers import wait_for

KEY = "a" * 40


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.chdir(tmp_path)
    import wandb
    from wandb.sdk.lib.wbauth import unauthenticate_session

    monkeypatch.setattr(wandb, "init", Mock())
    yield wandb
    unauthenticate_session()
    wandb.teardown()


def log_in(wandb, host=None):
    from wandb.sdk.lib.wbauth import write_netrc_auth

    write_netrc_auth(host=host or wandb.Settings().base_url, api_key=KEY)


def modes(wandb):
    return [call.kwargs["mode"] for call in wandb.init.call_args_list]


@pytest.mark.parametrize(
    ("saved", "host", "wanted", "expected"),
    [
        ("", None, "auto", "online"),
        ("mode = offline", None, "auto", "offline"),
        ("mode = disabled", None, "auto", "disabled"),
        ("mode = offline", None, "online", "online"),
        ("base_url = https://own.invalid", "https://own.invalid", "auto", "online"),
        ("base_url = https://own.invalid", None, "online", "offline"),
    ],
)
def test_host_key_and_mode_are_wandbs_own(saved, host, wanted, expected, wandb, tmp_path):
    log_in(wandb, host)
    (tmp_path / "settings").write_text(f"[default]\n{saved}\n")
    (run := RunFolder(tmp_path)).update_record(id="abc")
    (logger,) = build_loggers(Wandb(name="wandb", mode=wanted), {}, run)
    logger.log_metrics({"loss": 1.0}, 1)
    assert modes(wandb) == [expected]


@pytest.mark.parametrize(
    ("status", "calls", "exit_code"),
    [
        ("done", ["finish"], 0),
        ("failed", ["finish"], 1),
        ("interrupted", ["mark_preempting", "finish"], 1),
    ],
)
def test_wandb_learns_how_a_launch_ended(status, calls, exit_code, wandb, tmp_path):
    (run := RunFolder(tmp_path)).update_record(id="abc")
    (logger,) = build_loggers(Wandb(name="wandb", mode="offline"), {}, run)
    logger.experiment.reset_mock()
    close_loggers([logger], status)
    assert [name for name, *_ in logger.experiment.method_calls] == calls
    logger.experiment.finish.assert_called_once_with(exit_code=exit_code)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_an_offline_file_has_its_rows_after_a_signal_to_every_process(
    stop, status, micro, tmp_path
):
    out, log = tmp_path / "run", tmp_path / "log"
    arguments = (*micro, "model=comba", "trainer.max_steps=9999", "trainer.log_every_n_steps=50")
    arguments += ("logger=wandb", "logger.mode=offline", f"out={out}")
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": str(tmp_path)}
    process = start("proteus", arguments, log, quiet)
    wait_for(RunFolder(out).metrics)
    time.sleep(3)
    training = psutil.Process(process.pid)
    for each in (*training.children(recursive=True), training):  # as SLURM does
        each.send_signal(stop)
    assert "wandb cannot" not in finish([process], log, status)
    assert b"train/loss" in min(out.glob("wandb/offline-*/*.wandb")).read_bytes()


@pytest.mark.parametrize("failures", [1, 2])
def test_a_failing_wandb_does_not_end_the_training(
    failures, wandb, micro, tmp_path, proteus_command
):
    log_in(wandb)
    broken = Mock(**{f"{call}.side_effect": RuntimeError("gone") for call in ("log", "finish")})
    wandb.init.side_effect = [wandb.errors.CommError("timed out")] * failures + [broken]
    said = proteus_command(
        *micro, "model=comba", "trainer.max_steps=2", "logger=wandb", "out=r"
    ).err
    assert "wandb cannot start: timed out" in said and "only to metrics.jsonl" in said
    assert modes(wandb) == ["online", "offline"] and RunFolder("r").is_finished()
