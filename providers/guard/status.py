"""Whether a guard can run here, and whether one does."""

import os

from providers.guard.state import StateFile

KEY_VARIABLE = "GUARD_RUNPOD_API_KEY"


def guard_blocker(pod_id: str | None = None) -> str | None:
    """An error message if no guard could start or, given a pod, if none here is watching it."""
    if pod_id is not None:
        unwatched = f"No guard on this machine watches the pod: run `inferenceflow guard {pod_id}`."
        return None if _is_watched(StateFile(pod_id)) else unwatched
    if os.environ.get("GUARD_ENABLED", "").strip().lower() not in ("true", "1", "yes", "on"):
        return "The guard is switched off: set GUARD_ENABLED=true."
    if not os.environ.get(KEY_VARIABLE, "").strip():
        return f"The guard has no key of its own: set {KEY_VARIABLE}."
    return None


def _is_watched(state_file: StateFile) -> bool:
    if not state_file.path.exists():
        return False
    if probe := state_file.try_lock(shared=True):
        probe.close()
    return probe is None
