from django.contrib import admin
from django.urls import include, path

from inferenceflow.api import errors, reference, top_ups
from inferenceflow.console import errors as error_pages

urlpatterns = [
    path("v1/", include("inferenceflow.api.urls")),
    path("openapi.json", reference.document, name="openapi"),
    path("docs/", reference.page, name="api-reference"),
    path("stripe/events", top_ups.StripeEventsView.as_view(), name="stripe-events"),
    path("stripe/return", top_ups.return_page, name="stripe-return"),
    path("", include("inferenceflow.sign_in.urls")),
    path("", include("inferenceflow.console.urls")),
    path("admin/", admin.site.urls),
]

handler400 = errors.bad_request
handler404 = error_pages.not_found
handler500 = error_pages.server_error
