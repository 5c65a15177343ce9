"""Settings for all tests. Cloud clients get fixed or anonymous credentials, so that none goes looking for its own."""

import gc
import os
import signal
import socket
from collections import Counter

os.environ.update(
    AWS_ACCESS_KEY_ID="test-key-id",
    AWS_SECRET_ACCESS_KEY="test-secret-value",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    FSSPEC_GCS='{"token": "anon"}',
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    NO_GCE_CHECK="true",
    GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
    OMP_NUM_THREADS="1",
)
for name in ("FORCE_COLOR", "NO_COLOR", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest_plugins = ["tests.support.fixtures", "tests.support.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="Fail, rather than skip, the GPU tests without CUDA.")
    parser.addoption("--kills", type=int, default=3, help="How often the crash test kills a pack.")
    parser.addoption("--faults", type=int, default=6, help="How many seeded faults are tried.")
    parser.addoption("--fuzz-seconds", type=float, default=0, help="How long each fuzz test runs.")


def pytest_collection_finish():
    """Keep the garbage collector off the million objects of torch and Beam, as the commands do."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    """Count how the seeded faults ended."""
    reports = terminalreporter.stats.get("passed", [])
    endings = Counter(value for report in reports for key, value in report.user_properties if key == "fault")
    if terminalreporter.config.getoption("--faults") >= 100:
        for ending, count in sorted(endings.items()):
            terminalreporter.write_line(f"{count:5}  {ending}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("torch finds no CUDA device")
