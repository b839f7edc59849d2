"""Sign-in through OpenID Connect: operators to the admin, customers to their account."""
