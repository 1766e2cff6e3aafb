"""Jobs with ids, logs and per-call options, for people coming from IronWorker."""

from taskhub import Hub, Invalid, current_job

hub = Hub(max_timeout=3600)


@hub.task(name="mail.send")
def send(address: str) -> str:
    print(f"sending to {address}")
    return "sent"


@hub.task
def newsletter(addresses: list[str]) -> int:
    for done, address in enumerate(addresses, 1):
        send.enqueue(address)
        current_job().progress(done / len(addresses))
    try:
        newsletter.enqueue(addresses)
    except Invalid as error:  # unless the task says recursive=True
        print(error)
    return len(addresses)


if __name__ == "__main__":
    assert send("local@example.com") == "sent"  # a local run, with no queue

    job = newsletter.using(priority=2, timeout=60).enqueue(["a@example.com", "b@example.com"])
    with Hub() as elsewhere:  # a program that lacks the code
        by_name = elsewhere.call("mail.send", args=["c@example.com"]).enqueue()
        hub.worker().run(burst=True)
        print("by name:", by_name.result(timeout=30), "|", by_name.log(), end="")
    print("newsletter:", job.wait(timeout=30), job.result(), "|", job.log(), end="")
