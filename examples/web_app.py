"""A FastAPI app that enqueues jobs, reports their progress and mounts the dashboard.

From this folder, with `fastapi` and the extra `dashboard` installed:

    export DASHBOARD_PASSWORD=...
    taskhub worker web_app:hub &
    uvicorn web_app:app

    curl -i -X POST 'localhost:8000/primes?below=5000000'    # then GET its Location
"""

import math
import os
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request, Response
from pydantic import BaseModel

from taskhub import Hub, JobNotFound, State, current_job
from taskhub.dashboard import Dashboard

hub = Hub()
app = FastAPI()
app.mount("/dashboard", Dashboard(hub, password=os.environ["DASHBOARD_PASSWORD"]))


@hub.task(timeout=600)
def count_primes(below: int) -> int:
    found = 0
    for n in range(2, below):
        found += all(n % d for d in range(2, math.isqrt(n) + 1))
        if n % 10_000 == 0:
            current_job().progress(n / below, f"{found} so far")
    return found


class Count(BaseModel):
    state: State
    progress: float = 0
    message: str = ""
    primes: int | None = None


@app.post("/primes", status_code=202)
async def start_count(
    below: Annotated[int, Query(ge=2, le=10**7)], request: Request, response: Response
) -> dict[str, str]:
    job = await count_primes.aenqueue(below)
    response.headers["Location"] = str(request.url_for("read_count", id=job.id))
    return {"id": job.id}


@app.get("/primes/{id}")
async def read_count(id: str) -> Count:
    try:
        job = await hub.ajob(id)
    except JobNotFound:
        raise HTTPException(404) from None
    info = await job.ainfo()
    if info.state is State.SUCCEEDED:
        return Count(state=info.state, progress=1, primes=await job.aresult())
    fraction, message = info.progress or (0, "")
    return Count(state=info.state, progress=fraction, message=message)
