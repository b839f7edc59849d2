"""Tenants, API keys, wallets, rates, the ledger and card payments. It knows nothing of jobs."""
