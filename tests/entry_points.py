"""Making a folder look like one in which packages with entry points are installed."""

from pathlib import Path


def declare(folder: Path, package: str, points: dict[str, str], group="taskhub.backends") -> None:
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    lines = [f"{scheme} = {target}\n" for scheme, target in points.items()]
    (info / "entry_points.txt").write_text("".join([f"[{group}]\n", *lines]))
