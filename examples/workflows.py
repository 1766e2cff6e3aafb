"""Groups, callbacks and continuations, for people coming from Furious. Needs a store."""

from taskhub import Failure, Flow, Hub, current_job

hub = Hub(attempts=1)
hub.include("statistics", queue="maths")  # its public functions, by dotted name


@hub.task(priority=1)
def square(n: int) -> int:
    assert current_job().group  # the id of the job that is waiting for this one
    return n * n


@hub.task
def total(numbers: list[int]) -> int:
    return sum(numbers)


@hub.task
def sum_of_squares(count: int) -> Flow[int]:
    return hub.group(square.call(n) for n in range(count)).then(total)


@hub.task
def alert(failure: Failure) -> None:
    print("alert:", failure.task, failure.error)


if __name__ == "__main__":
    with hub.group() as batch:  # inserted together, on leaving the block
        batch.add(square.using(delay=0.001).call(3))
        batch.add(sum_of_squares.call(4))
        batch.add(hub.call("statistics.median", args=[[1, 2, 9]]))
        batch.then(total).catch(alert)
    hub.call("statistics.mean", args=[[]]).then(square).catch(alert).enqueue()

    hub.worker().run(burst=True)
    print("total:", batch.job.result(timeout=30))
