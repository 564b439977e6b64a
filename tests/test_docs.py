"""The README's examples run, and the manual is whole. Its other examples run in tests/heavy."""

import re

from support.docs import PAGES, examples, for_each, run_page
from support.files import ROOT

import vstore


def test_the_readme_leads_to_a_forecast(demo_folder, tmp_path):
    run_page(ROOT / "README.md", demo_folder, tmp_path)
    assert (tmp_path / "forecast.nc").is_file()


def test_the_typed_config_gives_samples(demo_folder, tmp_path):
    (tmp_path / "radklim.icechunk").symlink_to(demo_folder / "radklim.icechunk")
    (tmp_path / "samples.yaml").write_text(examples(ROOT / "docs" / "configs.md", "yaml"))
    samples = vstore.from_config(tmp_path / "samples.yaml")
    assert len(samples) == 19
    assert samples[0]["future"].shape == (2, 1, 64, 64)


def test_the_python_reference_has_every_public_name():
    text = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    assert set(re.findall(r"^::: vstore\.(\w+)$", text, re.M)) == set(vstore.__all__)


@for_each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
