"""A real OpenID provider, Django OAuth Toolkit, as a program. It prints its port and serves.

Whoever visits is signed in already, as the claims in their `person` cookie say.
"""

import json
import sys
import uuid
from urllib.parse import unquote
from wsgiref.simple_server import make_server

import django
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.urls import include, path
from joserfc.jwk import RSAKey


def visitor_from_cookie(get_response):
    from django.contrib.auth.models import AnonymousUser, User

    def middleware(request):
        request.user = AnonymousUser()
        if person := request.COOKIES.get("person"):
            request.user = User.objects.create(username=uuid.uuid4(), last_name=unquote(person))
        return get_response(request)

    return middleware


settings.configure(
    SECRET_KEY="provider",
    ALLOWED_HOSTS=["localhost"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "oauth2_provider"],
    MIGRATION_MODULES=dict.fromkeys(["auth", "contenttypes", "oauth2_provider"]),
    MIDDLEWARE=[f"{__name__}.visitor_from_cookie"],
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    OAUTH2_PROVIDER={
        "OIDC_ENABLED": True,
        "OIDC_RSA_PRIVATE_KEY": RSAKey.generate_key(2048).as_pem(private=True).decode(),
        "OAUTH2_VALIDATOR_CLASS": f"{__name__}.Validator",
        "PKCE_REQUIRED": True,
        "SCOPES": {"openid": "", "email": ""},
    },
)
django.setup()

from oauth2_provider.models import Application  # noqa: E402
from oauth2_provider.oauth2_validators import OAuth2Validator  # noqa: E402


class Validator(OAuth2Validator):
    """Claims under `userinfo` are kept out of the ID token."""

    oidc_claim_scope = None

    def get_additional_claims(self, request):
        return json.loads(request.user.last_name)

    def get_userinfo_claims(self, request):
        claims = super().get_userinfo_claims(request)
        return claims | claims.pop("userinfo", {})


urlpatterns = [path("o/", include("oauth2_provider.urls"))]

call_command("migrate", run_syncdb=True, verbosity=0)
Application.objects.create(
    client_id=sys.argv[1],
    client_secret=sys.argv[2],
    client_type="confidential",
    authorization_grant_type="authorization-code",
    algorithm="RS256",
    skip_authorization=True,
    # An address on loopback matches whatever its port.
    redirect_uris="http://testserver/sign-in/callback http://127.0.0.1/sign-in/callback",
)
with make_server("127.0.0.1", 0, get_wsgi_application()) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
