"""The dispatcher: it settles results, renews or expires leases, and leases requests to workers."""
