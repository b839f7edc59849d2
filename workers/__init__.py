"""The GPU worker: runs leased requests on an engine and reports the results. No Django."""
