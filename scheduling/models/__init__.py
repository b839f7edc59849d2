"""The scheduling app's Django models."""

from scheduling.models.catalog import Adapter, ModelRevision, ServedModel, Share, TokenizerFiles
from scheduling.models.files import StoredFile, Upload
from scheduling.models.hosts import Host
from scheduling.models.jobs import Event, Job
from scheduling.models.plans import Recommendation
from scheduling.models.pools import ModelLoad, PooledWorker
from scheduling.models.predictions import Prediction, PromiseShare, SpeedFit
from scheduling.models.requests import (
    Attachment,
    Lease,
    Outcome,
    PromptPrefix,
    RepeatedLine,
    Request,
)
from scheduling.models.scaling import Launch, ScalingPlan
from scheduling.models.singles import SingleRequest, UnansweredCall
from scheduling.models.telemetry import RequestTrace, WorkerSample
from scheduling.models.usage import DailyUsage
from scheduling.models.workers import Worker, WorkerStart

__all__ = [
    "Adapter", "Attachment", "DailyUsage", "Event", "Host", "Job", "Launch", "Lease", "ModelLoad",
    "ModelRevision", "Outcome", "PooledWorker", "Prediction", "PromiseShare", "PromptPrefix",
    "Recommendation", "RepeatedLine", "Request", "RequestTrace", "ScalingPlan", "ServedModel",
    "Share", "SingleRequest", "SpeedFit", "StoredFile", "TokenizerFiles", "UnansweredCall",
    "Upload", "Worker", "WorkerSample", "WorkerStart",
]  # fmt: skip
