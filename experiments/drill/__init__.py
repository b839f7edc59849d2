"""The fault drill: inject faults into a temporary stack in mid-batch, and audit the results."""
