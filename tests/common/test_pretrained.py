"""What is cached needs no Hub, and loading a model sends nothing to any service."""

import json
import shutil
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import modeling_utils

import proteus
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.language_model import LanguageModel
from common.eval.retrieval import Retrieval
from mone.model.backbone import load_backbone
from tests.small_models import save_model, small_tokenizer

NAME, COMMIT = "someone/model", "a" * 40
LOADERS = {
    "hf": lambda _: LanguageModel.from_hub(NAME, torch.device("cpu"), chat=True),
    "backbone": lambda _: load_backbone(NAME),
    "encoder": lambda reader: Retrieval(reader, "rag", NAME, None, None, None, chunk=8, k=[1]),
}


@contextmanager
def model_hub(folder):
    """Serve `folder` on loopback as the model NAME. `server.status` replaces every answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.command)
            file = folder / self.path.rpartition("/")[2]
            found = self.path.startswith(f"/{NAME}/resolve/") and file.is_file()
            body = file.read_bytes() if found else b"{}"
            self.send_response(server.status or (200 if found else 404))
            self.send_header("Content-Length", len(body))
            if not server.status:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", sha1(body).hexdigest())
                self.send_header("X-Error-Code", "" if found else server.missing)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status, server.folder = [], None, folder
        server.missing = "EntryNotFound"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save_model(tmp_path / "model", small_tokenizer("byte_level", True))
    with model_hub(tmp_path / "model") as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        ours = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        ours |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in (ours | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps its address
        monkeypatch.setenv("HF_TOKEN", "")
        # The call that would reach the conversion service is recorded in its place.
        server.conversions = []
        monkeypatch.setattr(
            modeling_utils, "auto_conversion", lambda *a, **_: server.conversions.append(a)
        )
        yield server


@pytest.mark.parametrize("status", [401, 503])
def test_a_cached_tokenizer_asks_the_hub_nothing(hub, status):
    first = Tokenizer.of_model(NAME)
    hub.asked, hub.status = [], status
    again = Tokenizer.of_model(NAME)
    assert (again.fingerprint, again.start) == (first.fingerprint, [1])
    assert again.encode_chat("Hi") == first.encode_chat("Hi") and not hub.asked


@pytest.mark.parametrize("loader", LOADERS)
def test_a_cached_model_asks_the_hub_nothing(hub, loader, reader):
    LOADERS[loader](reader)
    hub.asked, hub.status = [], 401
    LOADERS[loader](reader)
    assert not hub.asked


def test_a_mirror_may_answer_a_plain_404_for_an_optional_file(hub):
    hub.missing = ""
    (hub.folder / "generation_config.json").unlink()
    LOADERS["hf"](None)
    hub.asked, hub.status = [], 503
    assert LOADERS["hf"](None).prompts.frame and not hub.asked


def test_a_cached_config_is_not_taken_for_a_tokenizer(hub):
    load_backbone(NAME, weights=False)
    assert Tokenizer(NAME).fingerprint == Tokenizer(str(hub.folder)).fingerprint


@pytest.mark.parametrize("loader", LOADERS)
def test_weights_in_a_pickle_are_refused_and_no_conversion_is_asked_for(hub, loader, reader):
    weights = hub.folder / "model.safetensors"
    torch.save(load_file(weights), hub.folder / "pytorch_model.bin")
    weights.unlink()
    with pytest.raises(UserError, match="safetensors"):
        LOADERS[loader](reader)
    assert not hub.conversions and set(hub.asked) == {"HEAD", "GET"}


@pytest.mark.parametrize("loader", LOADERS)
def test_missing_weights_are_not_filled_at_random(hub, loader, reader):
    weights = load_file(hub.folder / "model.safetensors")
    del weights["model.layers.0.mlp.up_proj.weight"]
    save_file(weights, hub.folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lack .*up_proj"):
        LOADERS[loader](reader)


def name_attention(folder, name):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": name}))


@pytest.mark.parametrize("loader", [*LOADERS, "ours"])
def test_a_kernel_that_a_config_names_is_not_fetched(
    hub, loader, reader, finished_run, monkeypatch
):
    fetched = []  # in place of the call that would download it and import it
    monkeypatch.setattr(
        modeling_utils, "lazy_import_flash_attention", lambda name, **_: fetched.append(name)
    )
    if loader == "ours":
        shutil.copytree(finished_run / "model", hub.folder, dirs_exist_ok=True)
    name_attention(hub.folder, "someone/kernel")
    proteus.load(hub.folder) if loader == "ours" else LOADERS[loader](reader)
    assert not fetched


def test_a_config_may_still_ask_for_eager_attention(hub):
    name_attention(hub.folder, "eager")
    assert LOADERS["hf"](None).model.config._attn_implementation == "eager"


def test_a_tiny_backbone_with_zeroed_weights_is_refused(mone_run, tmp_path):
    weights = shutil.copytree(mone_run / "backbone", tmp_path / "backbone") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(UserError, match="damaged"):
        load_backbone(weights.parent)
