from django.db import migrations, models


def mark_calibration(apps, schema_editor):
    """Only calibration credits a wallet from this source, and its tenant may have been renamed."""
    credits = apps.get_model("billing", "Posting").objects.filter(source__startswith="calibration:")
    tenants = apps.get_model("billing", "Tenant").objects.filter(pk__in=credits.values("wallet"))
    tenants.update(internal_use="calibration")


class Migration(migrations.Migration):
    dependencies = [("billing", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="tenant",
            name="internal_use",
            field=models.CharField(
                blank=True,
                choices=[("calibration", "Calibration"), ("experiment", "Experiment")],
                db_default="",
                default="",
                help_text="Set if the service made it for its own work. Its charges are not "
                "revenue.",
                max_length=20,
            ),
        ),
        migrations.RunPython(mark_calibration, migrations.RunPython.noop),
    ]
