"""The admin's theme. All of its fonts, styles and scripts are served from here."""

LOGIN_REDIRECT_URL = "admin:index"  # The theme's sign-in form does not say where to go next.
FORMAT_MODULE_PATH = "inferenceflow.admin.formats"
_INDIGO = {
    "50": "#eef2ff",
    "100": "#e0e7ff",
    "200": "#c7d2fe",
    "300": "#a5b4fc",
    "400": "#a0aafb",
    "500": "#818cf8",
    "600": "#4f46e5",
    "700": "#4338ca",
    "800": "#3730a3",
    "900": "#312e81",
    "950": "#1e1b4b",
}
UNFOLD = {
    "SITE_TITLE": "InferenceFlow",
    "SITE_HEADER": "InferenceFlow",
    "SITE_SUBHEADER": "All times are UTC",
    "SITE_URL": None,
    "COLORS": {"primary": _INDIGO},
    "SITE_ICON": "/static/inferenceflow/icon.svg",
    "SITE_FAVICONS": [{"rel": "icon", "href": "/static/inferenceflow/icon.svg"}],
    "STYLES": ["/static/inferenceflow/admin.css"],
    "SIDEBAR": {"navigation": "inferenceflow.admin.sidebar.groups"},
    "DASHBOARD_CALLBACK": "inferenceflow.admin.overview.page.add_panels",
}
