"""Tells customers that a batch has ended, in the Standard Webhooks form."""
