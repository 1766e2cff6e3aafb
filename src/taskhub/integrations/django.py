"""Running a hub's tasks in a Django project."""

from __future__ import annotations

import os
from typing import Any

import django
from asgiref.sync import sync_to_async
from django.db import close_old_connections, connections, transaction
from django.utils.module_loading import autodiscover_modules

from taskhub import Flow, Hub, RunningJob

_inherited: list[object] = []
"""Connections of the process that forked this one, kept so that nothing closes them."""


def setup(hub: Hub) -> None:
    """Load the project and each app's `tasks` module. Call it in the module that workers load."""
    parent = os.getpid()

    @hub.on_process_start
    def disown_connections() -> None:
        if os.getpid() != parent:
            for connection in connections.all(initialized_only=True):
                _inherited.append(connection)
                del connections[connection.alias]

    hub.middleware(_FreshConnections)
    django.setup()
    autodiscover_modules("tasks")


def enqueue_on_commit(flow: Flow[Any], using: str | None = None) -> None:
    """Enqueue once the transaction commits, or at once outside one. Bad arguments raise now."""
    flow.check()
    transaction.on_commit(flow.enqueue, using)


class _FreshConnections:
    """Does around a job what Django does around a request.

    Connections belong to threads, and an async task's queries run on that of `sync_to_async`.
    """

    def __init__(self, job: RunningJob) -> None:
        pass

    def __enter__(self) -> None:
        close_old_connections()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            close_old_connections()
        else:  # an interrupt may have come in the middle of a query
            connections.close_all()

    async def __aenter__(self) -> None:
        await sync_to_async(self.__enter__)()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await sync_to_async(self.__exit__)(kind)
