import asyncio

from mishaps import hub
from opentelemetry import baggage, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from taskhub.integrations import opentelemetry

exporter = ConsoleSpanExporter(
    out=open("spans.jsonl", "a"),  # noqa: SIM115
    formatter=lambda span: span.to_json(indent=None) + "\n",
)
provider = TracerProvider()
# Unhurried, so that the spans arrive only if each process flushes as it ends.
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
trace.set_tracer_provider(provider)
opentelemetry.instrument(hub)
tracer = trace.get_tracer("app")


@hub.task
async def query():
    await asyncio.sleep(0.05)
    with tracer.start_as_current_span("query"):
        return baggage.get_baggage("customer")


@hub.task
def delegate():
    return hub.call("mishaps.succeed").enqueue().id


if __name__ == "__main__":
    hub.worker(processes=1).run(burst=True)
