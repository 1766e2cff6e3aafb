"""Checksum a folder's files in parallel: `python examples/checksums.py [FOLDER]`."""

import hashlib
import sys
from pathlib import Path

from taskhub import Fixed, Hub, current_job

hub = Hub()  # $TASKHUB_URL, or else sqlite:///taskhub.db


@hub.task(attempts=3, backoff=Fixed(0.1), retry_on=OSError, timeout=60)
def checksum(path: Path, stumble: bool = False) -> str:
    if stumble and current_job().attempt == 1:
        raise OSError("a passing fault, to show a retry")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    paths = sorted(path for path in folder.absolute().iterdir() if path.is_file())
    largest = max(paths, key=lambda path: path.stat().st_size, default=None)
    jobs = hub.enqueue_many(
        # The largest file starts first, so that it does not hold up the end.
        checksum.using(priority=10 if path == largest else 0).call(path, stumble=path == paths[0])
        for path in paths
    )
    hub.worker().run(burst=True)  # in production: taskhub worker checksums:hub
    for path, job in zip(paths, jobs, strict=True):
        print(f"{job.result(timeout=30)}  {path.name}  (attempts: {job.info().attempts})")
