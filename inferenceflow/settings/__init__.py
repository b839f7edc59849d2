"""All settings, a module for each topic."""

from inferenceflow.settings.admin import *  # noqa: F403
from inferenceflow.settings.deadlines import *  # noqa: F403
from inferenceflow.settings.fleet import *  # noqa: F403
from inferenceflow.settings.limits import *  # noqa: F403
from inferenceflow.settings.monitoring import *  # noqa: F403
from inferenceflow.settings.openapi import *  # noqa: F403
from inferenceflow.settings.payments import *  # noqa: F403
from inferenceflow.settings.providers import *  # noqa: F403
from inferenceflow.settings.schedule import *  # noqa: F403
from inferenceflow.settings.security import *  # noqa: F403
from inferenceflow.settings.services import *  # noqa: F403
from inferenceflow.settings.sign_in import *  # noqa: F403
from inferenceflow.settings.storage import *  # noqa: F403
from inferenceflow.settings.web import *  # noqa: F403
