"""Datasets and a run that many tests read and none changes, a small corpus, and files from the Hub."""

import pytest

import tokenmill
from tests.support.commands import pack
from tests.support.files import CHATML_FLAGS, SAMPLE, STORIES, put, stories


@pytest.fixture(scope="session")
def story_data(tmp_path_factory):
    url = tmp_path_factory.mktemp("stories")
    assert pack(STORIES, url, "--val-fraction", 0.03, "--task-size", "100kB").ok
    return url


@pytest.fixture(scope="session")
def pair_data(tmp_path_factory):
    url = tmp_path_factory.mktemp("pairs")
    assert pack(SAMPLE / "pairs.jsonl", url, "--kind", "pairs", "--val-fraction", 0.1).ok
    return url


@pytest.fixture(scope="session")
def chat_data(tmp_path_factory):
    url = tmp_path_factory.mktemp("chats")
    assert pack(SAMPLE / "chats.jsonl", url, "--kind", "chat", *CHATML_FLAGS, "--val-fraction", 0.1).ok
    return url


@pytest.fixture(scope="session")
def trained(story_data, tmp_path_factory):
    """A run of 150 steps, which also keeps step 100."""
    run = tmp_path_factory.mktemp("trained")
    options = {"seq_len": 32, "batch_size": 6, "device": "cpu", "eval_every": 50, "keep_every": 100}
    tokenmill.train(story_data, output=run, steps=150, **options)
    return run


@pytest.fixture
def corpus(tmp_path):
    """Three files, each a task at a task size of 20 kB."""
    for number in range(3):
        put(tmp_path / f"in/{number}.jsonl", stories(120)[number * 40 : number * 40 + 40])
    return tmp_path / "in"


@pytest.fixture(scope="session")
def hub():
    """`hub(repository, name)` is a file's local path. Tests that use it skip offline."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def download(repository, name="tokenizer.json"):
        try:
            return hf_hub_download(repository, name, etag_timeout=10)
        except (LocalEntryNotFoundError, HfHubHTTPError):
            pytest.skip(f"the Hub does not serve {repository} here")

    return download
