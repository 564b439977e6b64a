"""The manual's examples run on the demo's archive."""

import re

from support.docs import PAGES, examples, for_each, run_page
from support.files import ROOT

TUTORIAL = ROOT / "docs" / "tutorial.md"
WITH_EXAMPLES = [page for page in PAGES if examples(page, "sh") or examples(page, "python")]


@for_each([page for page in WITH_EXAMPLES if page not in (TUTORIAL, ROOT / "README.md")])
def test_examples_run(page, demo_folder, tmp_path):
    run_page(page, demo_folder, tmp_path)


def test_the_tutorials_network_beats_persistence(demo_folder, tmp_path):
    printed = run_page(TUTORIAL, demo_folder, tmp_path)
    errors = dict(re.findall(r"RMSE of (\w+): ([\d.]+)", printed))
    assert float(errors["model"]) < float(errors["persistence"])
