"""A folder with a recipe and its files, as a user has one."""

import shutil

from tests.support.curation import made_up
from tests.support.files import TOKENIZER, put
from tests.support.without_beam import tokenmill


class Project:
    def __init__(self, folder, recipe):
        self.folder, self.path = folder, folder / "study.yaml"
        put(folder / "crawl/a.jsonl", [made_up(seed, 20 + 3 * seed) for seed in range(60)])
        put(folder / "books/b.jsonl", [made_up(seed, 80) for seed in range(100, 120)])
        shutil.copy(TOKENIZER, folder / "tokenizer.json")
        self.path.write_text(recipe)

    def edit(self, old, new):
        assert old in self.path.read_text()
        self.path.write_text(self.path.read_text().replace(old, new))

    def build(self, *flags):
        return tokenmill("build", self.path, *flags)

    def datasets(self, *flags):
        return self.build("--json", *flags).json["datasets"]

    def built(self, *flags):
        return [name for name, dataset in self.datasets(*flags).items() if dataset["built"]]

    def ids(self, *flags):
        return {name: dataset["id"] for name, dataset in self.datasets(*flags).items()}

    def handed_over(self, folder):
        """What a colleague gets: everything but the output."""
        other = Project(folder, "")
        shutil.copytree(
            self.folder, folder, ignore=shutil.ignore_patterns("out"), dirs_exist_ok=True, copy_function=shutil.copy
        )
        return other
