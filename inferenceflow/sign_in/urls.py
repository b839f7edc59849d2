from django.conf import settings
from django.urls import path

from inferenceflow.sign_in import account, views

app_name = "sign_in"
urlpatterns = [
    path("sign-in/customer", views.as_customer, name="customer"),
    path("sign-in/callback", views.callback, name="callback"),
    path("account/", account.page, name="account"),
    path("account/keys", account.new_key, name="new-key"),
    path("account/keys/<int:key_id>/revoke", account.revoke_key, name="revoke-key"),
    path("account/sign-out", account.sign_out, name="sign-out"),
]
if settings.OIDC_ISSUER:  # The admin's sign-in page draws its button if this route exists.
    urlpatterns.append(path("sign-in/operator", views.as_operator, name="operator"))
