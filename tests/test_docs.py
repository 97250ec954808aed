"""The manual keeps up with the product."""

import re

from common.cli.config import CONFIGS, Composer
from common.files import read_yaml
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def dotted(node, prefix=""):
    for key, value in node.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        elif key != "defaults":
            yield f"{prefix}{key}"


def test_the_page_of_keys_has_every_key_and_no_other():
    verbs = [file for file in CONFIGS.glob("*.yaml") if file.stem != "changed_defaults"]
    keys = {key for file in verbs for key in dotted(Composer(file.stem).compose())}
    for file in CONFIGS.glob("*/*.yaml"):
        package = re.match(r"# @package _global_\.?(\w*)", file.read_text())
        group = package[1] if package else file.parent.name
        keys |= set(dotted(read_yaml(file), group and f"{group}."))
    named = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/config.md").read_text()))
    assert not keys - named
    assert not {name for name in named if "." in name} - keys - {"module.Class", "config.yaml"}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, (page.name, path, anchor)
