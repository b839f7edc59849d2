from django.contrib import admin

from inferenceflow.admin.base import RecordAdmin
from inferenceflow.models import Identity


@admin.register(Identity)
class IdentityAdmin(RecordAdmin):
    empty_hint = "One appears when an operator or a customer first uses single sign-on."
    editable = ("is_blocked",)
    list_display = ("subject", "email", "tenant", "user", "allowed", "created_at")
    fields = ("issuer", "subject", "email", "tenant", "user", "is_blocked", "created_at")
    list_select_related = ("tenant", "user")
    search_fields = ("email", "subject", "tenant__name")

    @admin.display(boolean=True, ordering="is_blocked")
    def allowed(self, identity: Identity) -> bool:
        return not identity.is_blocked
