"""`mone inspect`: a page that shows how strongly each token of a text was written."""

import os
from collections import defaultdict
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jinja2
import torch

from common.base.atomic import write_text, writing
from common.base.device import mixed_precision
from common.base.terminal import progress_bar
from common.data.documents import read_text
from common.errors import UserError
from common.runs.folder import RunFolder
from mone.model.fast import Trace
from mone.model.reader import OverflowedError, Reader
from mone.model.segments import Place, first_lead
from mone.schema.model import PAPER
from mone.schema.verbs import InspectConfig
from mone.verbs.write_ask import open_reader

MOST_CHARACTERS = 2**21  # about 500K tokens, each of which is an element of the page
SIGNATURE = b'<meta name="generator" content="mone inspect">'


class Piece(NamedTuple):
    text: str
    rate: float


class Segment(NamedTuple):
    pieces: list[Piece]
    norms: dict[int, float]  # by layer: the fast weights' distance from their initial values


def command(config: InspectConfig) -> None:
    out, source = Path(config.out).expanduser(), Path(config.context).expanduser()
    RunFolder(out.parent).require_writable()
    _require_replaceable(out)
    text, reader = _read(source), open_reader(config)
    segments = trace(reader, text)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, page(segments, source.name, Path(reader.backbone).name))
    print(out)


@torch.no_grad()
def trace(reader: Reader, text: str) -> list[Segment]:
    """Write `text` by segments. A token's rate is the mean over layers, heads and matrices."""
    if (kind := reader.model.settings.kind) != PAPER:
        raise UserError(
            f"`mone inspect` shows the write rates of the paper's layer, and this run has {kind}.",
            "Give a run with memory=paper.",
        )
    model, unwritten, start = reader.model, reader.unwritten().state, reader.prompts.start
    tokens = torch.tensor([*start, *reader.tokenizer.encode(text)], device=reader.device)
    offsets = [*[0] * (len(start) + 1), *reader.tokenizer.token_starts(text)[1:], len(text)]
    state, size, segments = unwritten, model.settings.segment, []
    parts = progress_bar("Writing", iterable=tokens.split(size), unit="segment", delay=2)
    lead = first_lead(model.backbone, 1, model.settings.overlap)
    for number, part in enumerate(parts):
        traces: list[Trace] = []
        first = number * size
        with mixed_precision(reader.device):
            state = model.write(state, part[None], Place(first, number, lead), traces)
        lead = torch.cat([lead, part[None]], 1)[:, len(part) :]
        norms = {i: float((state[i].weights - unwritten[i].weights).norm()) for i in state}
        if not torch.tensor(list(norms.values())).isfinite().all():
            raise OverflowedError(
                f"The memory overflowed in segment {number + 1}. "
                "Train with memory.renormalize=true."
            )
        by_layer = [each[0, 0].flatten(1) for each in traces[0].rates.values()]
        rates = torch.cat(by_layer, 1).float().mean(1).tolist()
        bounds = offsets[first : first + len(part) + 1]
        segments.append(Segment(_pieces(text, bounds, rates), norms))
    return segments


def page(segments: list[Segment], title: str, backbone: str) -> str:
    template = (resources.files("mone.verbs") / "inspection.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    rates = [piece.rate for segment in segments for piece in segment.pieces]
    norms = [float(torch.tensor(list(segment.norms.values())).norm()) for segment in segments]
    return environment.from_string(template).render(
        title=title,
        backbone=backbone,
        segments=segments,
        norms=norms,
        top_rate=max(rates) or 1.0,
        top_norm=max(norms) or 1.0,
    )


def _pieces(text: str, bounds: list[int], rates: list[float]) -> list[Piece]:
    """A character of several tokens takes their highest rate."""
    highest: dict[int, float] = defaultdict(float)
    for begin, rate in zip(bounds, rates, strict=False):
        highest[begin] = max(highest[begin], rate)
    return [Piece(text[a:b], highest[a]) for a, b in pairwise(bounds) if a < b]


def _read(path: Path) -> str:
    text = ""
    for piece in read_text(path):
        if len(text := text + piece) > MOST_CHARACTERS:
            raise UserError(
                f"{path} has more than {MOST_CHARACTERS:,} characters.", "Inspect a part of it."
            )
    if not text.strip():
        raise UserError(f"The context {path} is empty.", "Give a file that holds text.")
    return text


def _require_replaceable(out: Path) -> None:
    if not os.path.lexists(out):
        return
    if out.is_file():
        with writing(out), out.open("rb") as file:
            if not (head := file.read(200)) or SIGNATURE in head:
                return
    raise UserError(
        f"{out} exists, and is not a page of `mone inspect`.", "Choose another out=, or delete it."
    )
