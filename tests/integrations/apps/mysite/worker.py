from mysite.jobs import hub
from taskhub.integrations.django import setup

setup(hub)
