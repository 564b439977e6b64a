"""The pages of the manual whose examples need PyTorch."""

import re

from support.docs import PAGES, for_each, needs_torch, run_page
from support.files import ROOT

TUTORIAL = ROOT / "docs" / "tutorial.md"


@for_each([page for page in PAGES if needs_torch(page) and page != TUTORIAL])
def test_examples_run(page, demo_folder, tmp_path):
    run_page(page, demo_folder, tmp_path)


def test_the_tutorials_network_beats_persistence(demo_folder, tmp_path):
    printed = run_page(TUTORIAL, demo_folder, tmp_path)
    errors = dict(re.findall(r"RMSE of (\w+): ([\d.]+)", printed))
    assert float(errors["model"]) < float(errors["persistence"])
