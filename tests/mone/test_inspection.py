from html.parser import HTMLParser

import pytest
import torch

import mone
from mone import ops
from mone.verbs import inspection

TEXT = "meteor 1234 <script>alert(1)</script> & naïve 記憶 {{ 7 * 7 }}\n\n  zebra 1777 " * 3


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.shaded, self.in_token = [], "", False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.in_token = "--rate" in dict(attributes).get("style", "")

    def handle_endtag(self, tag):
        self.in_token = False

    def handle_data(self, text):
        self.shaded += text * self.in_token


def test_the_page_has_the_whole_text_as_text(mone_run, reader, tmp_path, mone_command):
    (text := tmp_path / "<b>.txt").write_text(TEXT, "utf-8")
    for _ in range(2):  # it replaces its own page
        mone_command("inspect", f"run={mone_run}", f"context={text}", f"out={tmp_path / 'a.html'}")
    page = Page(tmp_path / "a.html")
    assert page.shaded == TEXT and not {"script", "b", "link", "img"} & set(page.tags)
    assert page.tags.count("rect") == reader.write(TEXT).segments


def changes(reader, memory):
    unwritten = reader.unwritten().state
    return {i: float((x.weights - unwritten[i].weights).norm()) for i, x in memory.state.items()}


def test_it_shows_what_writing_does(reader, monkeypatch):
    text, rates, write = " meteor 1234 zebra 1777" * 20, [], ops.write
    segments = inspection.trace(reader, text)
    monkeypatch.setattr(ops, "write", lambda *x, **k: rates.append(k["rates"]) or write(*x, **k))
    memory = reader.write(text)
    shown = [piece.rate for segment in segments for piece in segment.pieces]
    by_layer = torch.cat([torch.cat(rates[layer::2], 1) for layer in (0, 1)])
    assert shown == pytest.approx(by_layer.mean((0, 2, 3))[:80].tolist(), rel=1e-3)
    assert segments[-1].norms == pytest.approx(changes(reader, memory), rel=1e-3)


def test_a_users_file_and_a_text_past_the_limit_are_refused(mone_run, tmp_path, mone_command):
    (text := tmp_path / "a.txt").write_text("a" * (inspection.MOST_CHARACTERS + 1))
    asked = ("inspect", f"run={mone_run}", f"context={text}")
    assert "not a page of" in mone_command(*asked, f"out={text}", status=2).err
    assert "2,097,152" in mone_command(*asked, f"out={tmp_path / 'a.html'}", status=2).err


def test_the_overlap_may_be_longer_than_a_segment(mone_run):
    reader, text = mone.load(mone_run), " meteor 1234 zebra 1777" * 5
    reader.model.settings = reader.model.settings.model_copy(update={"segment": 4, "overlap": 9})
    expected = changes(reader, reader.write(text))
    assert inspection.trace(reader, text)[-1].norms == pytest.approx(expected, rel=1e-4)
