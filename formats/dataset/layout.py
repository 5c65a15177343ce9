"""Where each file of a dataset lies."""

from formats import storage
from formats.hashes import hash_bytes
from formats.storage import urls

FOLDERS = (
    "manifests",
    "tables",
    "shards",
    "tokenizers",
    "receipts",
    "rejects",
    "drops",
    "columns",
    "signatures",
    "jobs",
)
# The pattern of the paths that Tokenmill writes below a dataset's folder, apart from `manifest.json`.
OWN_FILE = rf"({'|'.join(FOLDERS)})/[0-9a-f]{{32}}(\.\w+|/[\w.]+)?"
# The suffix for each kind of deduplication. A new definition of a signature takes a new one, so that no two are mixed.
SIGNATURE_KINDS = {"exact": "exact", "near": "near2"}


def shard_path(name: str) -> str:
    return f"shards/{name}.tok"


def rejects_path(key: str) -> str:
    """Name the list of a task's rejects. It lies beside the task's receipt, and lasts as long."""
    return f"receipts/{key}.rejects"


def drops_path(name: str) -> str:
    return f"drops/{name}"


def columns_path(name: str) -> str:
    return f"columns/{name}.parquet"


def column_table_path(name: str) -> str:
    """Name a table of column files. In `tables/`, the gc of a release that knows no columns would remove it."""
    return f"columns/{name}.table"


def hash_in(path: str) -> str | None:
    """Give the hash of a file's bytes, where its path is named by it."""
    folder, _, name = path.partition("/")
    return name[:32] if folder in ("drops", "tables", "rejects", "columns") else None


def signatures_path(shard: str, kind: str) -> str:
    """Name the signatures of a shard's documents. They last as long as a version names the shard."""
    return f"signatures/{shard}.{SIGNATURE_KINDS[kind]}"


def work_path(key: str, name: str) -> str:
    """Name a file that a task writes for later stages alone. gc removes it once no unfinished job needs it."""
    return f"jobs/{key}.work_{name}"


class Layout:
    def __init__(self, root: str) -> None:
        self.root = root

    def url(self, path: str) -> str:
        return urls.join(self.root, path)

    def manifest(self, version: str | None = None) -> str:
        return self.url(f"manifests/{version}.json" if version else "manifest.json")

    def table(self, name: str) -> str:
        return self.url(f"tables/{name}")

    def shard(self, name: str) -> str:
        return self.url(shard_path(name))

    def rejects(self, name: str) -> str:
        return self.url(f"rejects/{name}")

    def drops(self, name: str) -> str:
        return self.url(drops_path(name))

    def receipt(self, key: str) -> str:
        return self.url(f"receipts/{key}.json")

    def uncurated(self, version: str) -> str:
        """Locate the note of what a curated version was made from."""
        return self.url(f"receipts/{version}.uncurated")

    def job(self, name: str) -> str:
        return self.url(f"jobs/{name}.json")

    def job_plan(self, name: str, stage: int) -> str:
        """Locate the tasks of a job's stage, by its number from 0."""
        return self.url(f"jobs/{name}.tasks{stage or ''}")

    def job_done(self, name: str) -> str:
        """Locate the receipt of a job's last stage."""
        return self.url(f"jobs/{name}.done")

    def copy_to(self, other: "Layout", path: str) -> None:
        with storage.writer(other.url(path)) as file:
            storage.copy_to(self.url(path), file)

    def put_table(self, data: bytes) -> str:
        name = hash_bytes(data)
        storage.write(self.table(name), data)
        return name
