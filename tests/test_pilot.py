"""Planning a cluster's work: `pilot`, `prepare` for a target, and `budget_gpu_hours`."""

import csv
import json
import re
import shutil
import socket
import sys
import time

import datasets
import pytest
import torch
from huggingface_hub import constants

from common.data.tokenizer import Tokenizer
from common.reproduce.manifest import stored_choice
from common.runs.folder import RunFolder
from common.tasks.benchmarks import RECALL_QA
from common.tasks.stand_ins import stand_in_rows
from common.train.module import TrainingModule
from common.train.rates import Rate, store_rate
from proteus.cli import main
from proteus.ops import kernels
from proteus.ops.comba import Comba
from proteus.schema.verbs import Scale
from tests.fake_hub import fake_hub
from tests.helpers import FIXTURES, documents, python, train_config, write_jsonl
from tests.small_models import save_model, small_tokenizer

FIGURE3 = ("figure3", "scale=smoke", "proteus.figure3_blocks=[1]")
GENERATED = ("size=micro", "model=transformer", "data=recall")


@pytest.fixture(autouse=True)
def connections(tmp_path, monkeypatch, pytestconfig):
    """Each test has a cache and a folder of its own, and can reach no other machine."""
    (cache := tmp_path / "cache").mkdir()
    (cache / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))
    monkeypatch.setenv("PROTEUS_MONE_CACHE", str(cache))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    hosts, resolve = [], socket.getaddrinfo

    def on_loopback(host, *arguments, **options):
        hosts.append(host)
        if host != "127.0.0.1":
            pytest.fail(f"This must not reach {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    return hosts


@pytest.fixture
def go_offline(connections, monkeypatch):
    def go():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        connections.clear()

    return go


def on_h100(config, seconds, **changes):
    hardware = {"device": "NVIDIA H100 80GB HBM3", "is_gpu": True, "per_node": 8, "nodes": 1}
    store_rate(config, Rate(**hardware | changes, step_seconds=seconds, measured_at="2026-01-01"))


def test_a_pilot_times_real_steps_and_a_dry_run_uses_them(tmp_path, monkeypatch, proteus_command):
    take_step, rates, seconds = TrainingModule.training_step, [], [100, 50, 1, 3]

    def noting(module, batch):
        rates.append(module.learning_rate)
        return take_step(module, batch)

    monkeypatch.setattr(TrainingModule, "training_step", noting)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(seconds[: len(rates)]))
    keys = (*GENERATED, "trainer.accelerator=cpu", "trainer.max_steps=36000")
    said = proteus_command("pilot", *keys, "steps=4").out
    assert rates == pytest.approx([0.01 * step / 3600 for step in (1, 2, 3, 4)])  # the recipe's
    assert not list((tmp_path / "work").iterdir())
    assert "2 s per step, 128 tokens/s" in said and "for 1 training: 20 CPU hours" in said

    def dry_run(*more):
        return proteus_command("train", *keys, *more, "dry_run=true").out

    assert "take 20 CPU hours" in dry_run("seed=1", "optimizer.lr=0.1")
    for other in ("data.context=128", "model.hidden_size=64", "trainer.devices=2", "mfu=0.5"):
        assert "an assumed MFU" in dry_run(other), other


def test_a_login_node_uses_the_speed_of_the_gpu_that_it_assumes(proteus_command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    keys = (*GENERATED, "trainer=ddp", "trainer.max_steps=3600")
    on_h100(train_config(*keys), seconds=2)
    on_h100(train_config(*keys), seconds=5, device="NVIDIA A100-SXM4-80GB")

    def dry_run(*more):
        return proteus_command("train", *keys, *more, "dry_run=true").out.splitlines()[-1]

    assert "take 16 GPU hours, or 2h 00m on 8 x NVIDIA H100" in dry_run()
    assert "take 40 GPU hours" in dry_run("gpu=a100")
    for other in (
        "gpu=h200",
        "trainer.devices=4",
        "trainer.num_nodes=2",
        "trainer.accelerator=cpu",
    ):
        assert "an assumed MFU" in dry_run(other), other


def test_a_pilot_of_a_target_goes_on_where_it_stopped(corpus, tmp_path, proteus_command):
    keys = ("figure3", "scale=smoke", "proteus.figure3_blocks=[1,2]", "proteus.seeds=[0,1]")
    keys += ("trainer.accelerator=cpu", "data=local", f"data.path={corpus}")
    first, second = (proteus_command("pilot", *keys, "steps=3", "trainings=1").out for _ in "12")
    assert "Titans's cpp kernel" in first and "Not measured, for 4 jobs" in first
    assert "to measure 1 more training" in first
    assert "blocks2-seed0: " in second and "for 4 trainings" in second and "Not meas" not in second
    listing = proteus_command("reproduce", *keys, "dry_run=true").out
    assert listing.count("  measured\n") == 4 and not list((tmp_path / "work").iterdir())


@pytest.mark.slow
def test_the_ranks_of_a_launcher_share_one_pilot(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    keys = (*FIGURE3[:2], "proteus.figure3_blocks=[1,2]", "steps=3")
    keys += ("trainer=ddp", "trainer.devices=2", "trainer.accelerator=cpu")
    said = python("-m", "torch.distributed.run", *launch, "-m", "proteus", "pilot", *keys).stdout
    assert said.count("ok      steps") == 2 and said.count("for 2 trainings") == 1
    assert "on 2 x CPU" in said and not list((tmp_path / "work").iterdir())


def test_mone_has_a_pilot(quick, tmp_path, mone_command):
    assert "Measured by `pilot`, for 1 training" in mone_command("pilot", *quick[1:], "steps=3").out
    assert "s per step that `pilot` measured" in mone_command(*quick, "dry_run=true").out
    assert not list((tmp_path / "work").iterdir())


def test_one_pilot_names_every_fault_and_its_fix(
    fineweb, tmp_path, use_hub, monkeypatch, proteus_command
):
    small_tokenizer("byte_level", start=False).save_pretrained(tmp_path / "tokenizer")
    monkeypatch.setattr(kernels, "_faults", {})
    monkeypatch.setattr(Comba, "cpp", lambda *_, **__: 1 / 0)
    keys = ("size=micro", "model=comba", "trainer.accelerator=cpu", "data=fineweb")
    keys += ("tokenizer=llama2", f"trainer.max_steps={10**13}")
    llama = {"meta-llama/Llama-2-7b-hf": tmp_path / "tokenizer"}
    with fake_hub(fineweb, others=llama, gated=llama) as (address, sent):
        use_hub(address)
        result = proteus_command("pilot", *keys, status=2)
    assert re.findall(r"FAILED +(\w+)", result.out) == ["kernels", "download", "disk"]
    assert "ok      download  the corpus" in result.out and not sent
    fixes = ("kernel=torch", "huggingface.co/meta-llama/Llama-2-7b-hf", "data.cache_dir=")
    assert all(fix in result.err for fix in fixes)


def test_a_pilot_does_not_start_a_gpu_recipe_on_a_cpu(monkeypatch, proteus_command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    keys = (*GENERATED, "data.batch_size=1000000", "data.context=8192")
    assert "Run it on a node with GPUs" in proteus_command("pilot", *keys, status=2).err


def test_a_failed_step_fails_the_pilot_and_leaves_nothing(tmp_path, monkeypatch, capfd):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(TrainingModule, "training_step", exhausted)
    assert main(["pilot", *GENERATED, "trainer.accelerator=cpu"]) == 1
    assert "lower data.micro_batch_size" in capfd.readouterr().err
    assert not list((tmp_path / "work").iterdir()) and not (tmp_path / "cache/rates").exists()


def served_rows(folder, split, rows):
    folder.mkdir(parents=True)
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_a_prepared_target_of_proteus_runs_offline(
    fineweb, tmp_path, use_hub, go_offline, connections, monkeypatch, proteus_command
):
    monkeypatch.setattr("proteus.paper.targets.LONG_CONTEXT", [("transformer", 1)])
    small_tokenizer("byte_level", start=False).save_pretrained(tmp_path / "tokenizer")
    others = {"some/tokenizer": tmp_path / "tokenizer"}
    for task, benchmark in RECALL_QA.items():
        rows = served_rows(tmp_path / task, benchmark.split, stand_in_rows(task))
        others[f"datasets/{benchmark.hub_id}"] = rows
    keys = ("figure2", *FIGURE3, "trainer.accelerator=cpu", "eval.stand_ins=never")
    keys += ("data=fineweb", "data.validation_share=0.1", "tokenizer.name=some/tokenizer")
    with fake_hub(fineweb, others=others) as (address, sent):
        use_hub(address)
        listing = proteus_command("prepare", *keys).out
    size = (tmp_path / "swde/validation.jsonl").stat().st_size
    assert f" {size / 1000:.3g}KB  the dataset hazyresearch/based-swde-v2\n" in listing
    assert "in 5 downloads" in listing and not list((tmp_path / "work").iterdir())
    assert sum(name.endswith(".parquet") for name in sent) < 4

    go_offline()
    monkeypatch.setattr(Tokenizer, "encode_documents", lambda *_: pytest.fail("It tokenizes."))
    assert proteus_command("pilot", *keys, "dry_run=true").out.count(": cached\n") == 5
    proteus_command("reproduce", *keys, "out=out")
    report = (tmp_path / "work/out/report/figure2.csv").read_text()
    assert "missing" not in report and not connections
    shutil.rmtree(tmp_path / "cache/tokens"), shutil.rmtree(tmp_path / "cache/downloads")
    assert "run `prepare`" in proteus_command("pilot", *keys, "dry_run=true", status=2).err


def test_a_prepared_target_of_mone_runs_offline(
    tmp_path, use_hub, go_offline, connections, mone_command
):
    tokenizer = small_tokenizer("byte_level", start=False)
    for name in ("backbone", "encoder"):
        save_model(tmp_path / name, tokenizer, max_position_embeddings=2048)
    write_jsonl(tmp_path / "essays/train.jsonl", documents(20))
    others = {"some/backbone": tmp_path / "backbone", "some/encoder": tmp_path / "encoder"}
    keys = ("table1", "scale=smoke", "trainer.accelerator=cpu", "backbone.name=some/backbone")
    keys += ("method.encoder=some/encoder", "data.haystack=essays", "mone.lengths=[272]")
    keys += ("data.context=272", "data.min_context=272", "data.easy_samples=0", "init.name=random")
    with fake_hub(tmp_path / "essays", "baber/paul_graham_essays", others=others) as (
        address,
        sent,
    ):
        use_hub(address)
        listing = mone_command("prepare", *keys, "dry_run=true").out
        assert "in 3 downloads" in listing and not sent
        mone_command("prepare", *keys)
    go_offline()
    mone_command("reproduce", *keys, "out=out")
    assert (
        not connections and "missing" not in (tmp_path / "work/out/report/table1.csv").read_text()
    )


def test_a_budget_keeps_its_choice_and_marks_every_table(corpus, tmp_path, proteus_command):
    text = ("data=local", f"data.path={corpus}")
    keys = (*FIGURE3, *text, "out=out")
    job = ("size=micro", "model=titans", "schedule.blocks=1", "model.num_hidden_layers=1", *text)
    on_h100(train_config(*job), seconds=3600, per_node=1)  # so 3 hours, and a sixth for scoring
    too_small = proteus_command("reproduce", *keys, "budget_gpu_hours=1", status=2).err
    assert "the smallest plan takes 1.17 GPU hours" in too_small
    whole = proteus_command("reproduce", *keys, "budget_gpu_hours=4", "dry_run=true").out
    assert "The whole scale fits" in whole and not list((tmp_path / "work").iterdir())

    mark = "Scaled down to fit a budget of 3 GPU hours: trainer.max_steps=2."
    assert mark in proteus_command("prepare", *keys, "budget_gpu_hours=3").out
    on_h100(train_config(*job), seconds=7200, per_node=1)  # nothing has begun, so it may shrink
    slower = proteus_command("reproduce", *keys, "budget_gpu_hours=3", "dry_run=true").out
    assert "GPU hours: trainer.max_steps=1." in slower
    for seconds in (1, 7200):  # it does not grow past what was prepared, nor change once begun
        on_h100(train_config(*job), seconds=seconds, per_node=1)
        assert mark in proteus_command("reproduce", *keys, "budget_gpu_hours=3").out
    run = RunFolder("out/runs/micro-titans-blocks1-seed0")
    assert run.is_finished() and run.metrics()[-1]["step"] == 2
    tables = list((tmp_path / "work/out/report").glob("*.csv"))
    assert len(tables) > 1
    for table in tables:
        assert all(mark in row["note"] for row in csv.DictReader(table.read_text().splitlines()))
    assert "with budget_gpu_hours=3" in proteus_command("reproduce", *keys, status=2).err
    more = ("proteus.seeds=[0,1]", "budget_gpu_hours=3")
    assert "takes 8.67 GPU hours" in proteus_command("reproduce", *keys, *more, status=2).err


@pytest.mark.parametrize(("hours", "size", "is_whole"), [(200, "760m", False), (70, "340m", True)])
def test_a_budget_takes_a_smaller_model_before_it_starves_a_large_one(
    hours, size, is_whole, proteus_command
):
    keys = ("figure3", "scale=paper", "proteus.figure3_blocks=[16]", f"budget_gpu_hours={hours}")
    listing = proteus_command("reproduce", *keys, "dry_run=true").out
    assert f"proteus.sizes=[{size}]" in listing and ("max_steps" not in listing) == is_whole
    spent = float(re.search(r"The plan takes ([\d.]+) GPU hours, at an assumed MFU", listing)[1])
    assert spent <= hours if is_whole else spent == hours
    tokens, cache = re.search(
        r"(?s)seed0 +([\d.]+)B .*token cache[ -]+([\d.]+)GB", listing
    ).groups()
    assert float(cache) == pytest.approx(2 * float(tokens), rel=0.03)


def test_a_stored_choice_opens(tmp_path):
    shutil.copy(FIXTURES / "budget_reproduce.json", tmp_path / "reproduce.json")
    scale = stored_choice(tmp_path).applied_to(Scale.parse({}))
    assert (scale.sizes, scale.train) == (["760m"], ["trainer.max_steps=57827"])
