"""The manual keeps up with the product."""

import re

from scripts import config_page
from tests.helpers import PAGES


def test_the_page_of_keys_is_that_of_the_fields():
    assert config_page.PAGE.read_text("utf-8") == config_page.page(), "Run `make docs`."


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, (page.name, path, anchor)
