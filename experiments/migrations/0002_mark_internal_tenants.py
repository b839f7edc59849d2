from django.db import migrations


def mark_experiments(apps, schema_editor):
    runs = apps.get_model("experiments", "Run").objects.all()
    tenants = apps.get_model("billing", "Tenant").objects.filter(pk__in=runs.values("tenant"))
    tenants.update(internal_use="experiment")


class Migration(migrations.Migration):
    dependencies = [("billing", "0002_mark_internal_tenants"), ("experiments", "0001_initial")]

    operations = [migrations.RunPython(mark_experiments, migrations.RunPython.noop)]
