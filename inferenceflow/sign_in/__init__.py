"""Signing in: customers' sessions, and OpenID Connect for operators and customers."""
