"""`nox` runs every check. Arguments after `--` go to pytest: `nox -s tests -- -k redis`."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_existing_virtualenvs = True

PACKAGES = [Path(), *sorted(Path("backends").glob("*/")), Path("examples/plugin")]
PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, group: str) -> None:
    """All in one command, since the packages depend on each other and are on no index."""
    editable = [f"--editable=./{package}" for package in PACKAGES]
    session.install(*editable, *nox.project.dependency_groups(PROJECT, group))


@nox.session
def lint(session: nox.Session) -> None:
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    install(session, "types")
    session.run("mypy", *(package / "src" for package in PACKAGES))


@nox.session
def imports(session: nox.Session) -> None:
    install(session, "imports")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    install(session, "tests")
    # More processes than cores, because most tests wait for a server, a worker or the clock.
    session.run("pytest", "--numprocesses=4", *session.posargs)
