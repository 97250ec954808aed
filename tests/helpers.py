"""What several test files share."""

import json
import random
import re
import shlex
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from string import Template

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from common.cli.config import Composer
from common.config.catalog import CONFIGS
from common.data.tokenizer import Tokenizer
from common.runs.folder import RunFolder
from mone.cli import PROGRAM as MONE
from proteus.cli import PROGRAM as PROTEUS
from proteus.train import build_model

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("pretrained/*/README.md")])
PROGRAMS = {"proteus": PROTEUS, "mone": MONE}
SCHEMAS = [verb.config for program in PROGRAMS.values() for verb in program.verbs.values()]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = sorted(path.stem for path in (CONFIGS / "proteus/model").glob("*.yaml"))
RECURRENT = [name for name in MODELS if name not in ("transformer", "hope", "titans_mag")]


def composer(command, config_dir=None, saved=None):
    """Return the composer of a command such as `mone eval`. A program alone means its `train`."""
    program, _, verb = command.partition(" ")
    return Composer(PROGRAMS[program].verbs[verb or "train"].config, config_dir, saved)


def compose(*overrides):
    return composer("proteus").compose(overrides)


@cache  # Hydra takes longer than building a micro model
def train_config(*overrides):
    return composer("proteus").load(overrides)


def micro_model(name, *overrides):
    """A micro model with blocks where it admits them, and no parameter at its start value."""
    blocks = [] if name == "transformer" else ["schedule.blocks=4", "schedule.horizon=42"]
    torch.manual_seed(0)
    config = train_config("size=micro", f"model={name}", *blocks, *overrides)
    model = build_model(config, Tokenizer("bytes"))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def random_ids(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed))


def documents(count, seed=0, words=40):
    """Distinct documents, with line breaks and text beyond ASCII."""
    generator = random.Random(seed)
    vocabulary = ["the", "memory", "opens", "a", "block", "café", "naïve", "記憶", "and\nthen"]
    return [
        f"Document {seed}-{index}: " + " ".join(generator.choices(vocabulary, k=words))
        for index in range(count)
    ]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def snapshot(folder):
    """Every file's bytes and time of change."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def python(*arguments, status=0, **options):
    """Run a new Python process, and check its exit status."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status, result.stderr
    return result


def downloaded(name):
    """The folder of a model from the Hub. The test is skipped where it cannot be had."""
    try:
        wanted = ["*.json", "*.txt", "model.safetensors"]
        return snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


def commands_of(page):
    """Return the arguments of each of our commands in the page's shell blocks."""
    text = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    variables, commands = {}, []
    for line in text.splitlines():
        variables |= dict(re.findall(r'^(\w+)="(.*)"$', line))
        if line.startswith(("proteus ", "mone ")):
            commands.append(shlex.split(Template(line).safe_substitute(variables), comments=True))
    return commands


def history(out):
    """The metrics that do not depend on the clock."""
    rows = RunFolder(out).metrics()
    return [
        {key: value for key, value in row.items() if key != "tokens_per_second"} for row in rows
    ]


def weights(out):
    return load_file(out / "model/model.safetensors")


def wait_for(condition, pause=0.01):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)
