from django.conf import settings
from django.urls import path

from inferenceflow.sign_in import views

app_name = "sign_in"
urlpatterns = [
    path("sign-in/customer", views.as_customer, name="customer"),
    path("sign-in/callback", views.callback, name="callback"),
]
if settings.OIDC_ISSUER:  # The admin's sign-in page draws its button if this route exists.
    urlpatterns.append(path("sign-in/operator", views.as_operator, name="operator"))
