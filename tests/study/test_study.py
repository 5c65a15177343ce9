"""The example study, from its crawl to its verdicts. `make test-study` runs this."""

import shutil

import tokenmill
from tests.support.files import ROOT


def test_the_verdicts_find_the_planted_harm_and_none_where_there_is_none(tmp_path):
    folder = shutil.copytree(
        ROOT / "examples/study", tmp_path / "examples/study", ignore=shutil.ignore_patterns("*.lock")
    )
    result = tokenmill.build(folder / "recipe.yaml")
    left = tokenmill.query(
        result.datasets["clean"].url, "SELECT count(*) AS pages, count_if(domain LIKE 'deals%') AS spam FROM documents"
    )
    assert list(left) == [{"pages": 1500, "spam": 0}]
    assert {name: verdict.comparisons[0].better for name, verdict in result.verdicts.items()} == {
        "does-cleaning-help": "clean",
        "does-spam-harm": "clean",
        "do-copies-harm": "clean",
        "against-itself": None,
    }
    harm, noise = (
        abs(result.verdicts[name].comparisons[0].difference) for name in ("does-cleaning-help", "against-itself")
    )
    assert harm > 3 * noise
