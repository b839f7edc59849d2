import pytest

from tests.workers.control_plane import ControlPlane


@pytest.fixture
def start_worker(redis_url, tmp_path):
    """Starts a real worker process, and returns the control plane's side of it."""
    planes = []

    def start(*flags, url=redis_url, name=None, worker_url=None, ready=True):
        plane = ControlPlane(url, tmp_path / f"worker-{len(planes)}.log", name)
        planes.append(plane)
        plane.start("--engine", "simulated", *flags, url=worker_url)
        if ready:
            plane.assign()
            plane.await_state("ready")
        return plane

    yield start
    for plane in planes:
        plane.close()
