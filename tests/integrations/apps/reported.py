import logging

import sentry_sdk
from mishaps import hub
from sentry_sdk.integrations.logging import LoggingIntegration

from taskhub.integrations import sentry

sentry_sdk.init(
    auto_enabling_integrations=False, integrations=[LoggingIntegration(event_level=logging.ERROR)]
)
sentry.instrument(hub)


@hub.task
async def tag():
    sentry_sdk.set_tag("customer", "7")
    sentry_sdk.capture_message("noted")


if __name__ == "__main__":
    hub.worker(processes=1).run(burst=True)
