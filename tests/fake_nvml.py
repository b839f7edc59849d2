"""Fake NVML calls. The module imports only pynvml, so that a subprocess can run it at start-up."""

from types import SimpleNamespace

import pynvml


def fake_calls(gpus, driver):
    """Replacements for pynvml's functions, by name. A GPU's handle is its index.

    A value of None in a GPU's dict is unsupported. A number for `driver` is nvmlInit's error.
    """

    def init():
        if isinstance(driver, int):
            raise pynvml.NVMLError(driver)

    def read(key):
        def call(handle):
            if gpus[handle][key] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            value = gpus[handle][key]
            return SimpleNamespace(**value) if isinstance(value, dict) else value

        return call

    return {
        "nvmlInit": init,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": read("uuid"),
        "nvmlDeviceGetName": read("name"),
        "nvmlDeviceGetMemoryInfo": read("memory"),
        "nvmlDeviceGetCudaComputeCapability": read("capability"),
        "nvmlDeviceGetUtilizationRates": read("utilization"),
        "nvmlDeviceGetPowerUsage": read("milliwatts"),
    }
