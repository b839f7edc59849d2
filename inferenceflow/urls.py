from django.contrib import admin
from django.urls import include, path

from inferenceflow.api import errors

urlpatterns = [
    path("v1/", include("inferenceflow.api.urls")),
    path("admin/", admin.site.urls),
]

handler400 = errors.bad_request
handler404 = errors.not_found
handler500 = errors.server_error
