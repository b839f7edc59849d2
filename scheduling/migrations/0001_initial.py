import django.core.validators
import django.db.models.deletion
import django.db.models.expressions
import django.utils.timezone
from django.db import migrations, models

import scheduling.models.files
import scheduling.models.jobs


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("billing", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="ModelRevision",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("repository", models.CharField(max_length=1000)),
                ("revision", models.CharField(max_length=100)),
                ("tokenizer_revision", models.CharField(max_length=100)),
                ("context_length", models.PositiveIntegerField()),
                ("embedding_size", models.PositiveIntegerField(null=True)),
                ("is_current", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="ServedModel",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                (
                    "default_output_limit",
                    models.PositiveIntegerField(
                        help_text="For requests that set no limit of their own.",
                        validators=[django.core.validators.MinValueValidator(1)],
                    ),
                ),
                (
                    "accepts_jobs",
                    models.BooleanField(default=True, help_text="Admitted jobs run on regardless."),
                ),
                (
                    "fixed_slots",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="For every worker, whatever it was started with.",
                        null=True,
                    ),
                ),
                (
                    "adaptive_slots",
                    models.BooleanField(
                        blank=True, help_text="Overrides ADAPTIVE_DISPATCH_ENABLED.", null=True
                    ),
                ),
                (
                    "reorders_requests",
                    models.BooleanField(
                        default=True,
                        help_text="Run shared prefixes together and long requests first.",
                    ),
                ),
                (
                    "trace_requests",
                    models.BooleanField(default=False, help_text="Record each request's timing."),
                ),
                (
                    "hourly_cost_micro_usd",
                    models.PositiveBigIntegerField(
                        blank=True,
                        help_text="In USD, for each worker that is not rented here. Empty for unknown.",
                        null=True,
                        verbose_name="hourly cost of a worker",
                    ),
                ),
                ("fair_clock", models.FloatField(default=0, editable=False)),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "public_id",
                    models.CharField(
                        default=scheduling.models.jobs.new_batch_id, max_length=40, unique=True
                    ),
                ),
                (
                    "endpoint",
                    models.CharField(
                        choices=[
                            ("/v1/chat/completions", "Chat"),
                            ("/v1/completions", "Completions"),
                            ("/v1/embeddings", "Embeddings"),
                            ("/v1/responses", "Responses"),
                        ],
                        max_length=40,
                    ),
                ),
                ("completion_window", models.CharField(max_length=20)),
                ("metadata", models.JSONField(null=True)),
                ("strict", models.BooleanField(default=False)),
                ("max_cost_micro_usd", models.PositiveBigIntegerField(null=True)),
                ("skip_invalid_lines", models.BooleanField(default=False)),
                ("output_expires_after", models.DurationField(null=True)),
                ("idempotency_key", models.CharField(blank=True, max_length=255)),
                ("submission_digest", models.CharField(max_length=64)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating", "Validating"),
                            ("in_progress", "In Progress"),
                            ("finalizing", "Finalizing"),
                            ("cancelling", "Cancelling"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("expired", "Expired"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="validating",
                        max_length=20,
                    ),
                ),
                (
                    "stop",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("batch_cancelled", "Cancelled"),
                            ("batch_expired", "Expired"),
                            ("max_cost_reached", "Max Cost"),
                        ],
                        max_length=20,
                    ),
                ),
                ("errors", models.JSONField(default=list)),
                ("counter_offer", models.CharField(blank=True, max_length=20)),
                ("setbacks", models.PositiveIntegerField(default=0)),
                ("retry_at", models.DateTimeField(null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("deadline_at", models.DateTimeField()),
                ("expires_at", models.DateTimeField()),
                ("validated_at", models.DateTimeField(null=True)),
                ("in_progress_at", models.DateTimeField(null=True)),
                ("finalizing_at", models.DateTimeField(null=True)),
                ("cancelling_at", models.DateTimeField(null=True)),
                ("completed_at", models.DateTimeField(null=True)),
                ("failed_at", models.DateTimeField(null=True)),
                ("expired_at", models.DateTimeField(null=True)),
                ("cancelled_at", models.DateTimeField(null=True)),
                ("purged_at", models.DateTimeField(null=True)),
                ("input_rate", models.PositiveBigIntegerField(default=0)),
                ("output_rate", models.PositiveBigIntegerField(default=0)),
                ("late_input_rate", models.PositiveBigIntegerField(default=0)),
                ("late_output_rate", models.PositiveBigIntegerField(default=0)),
                ("booked_output", models.PositiveBigIntegerField(null=True)),
                ("longest_input", models.PositiveIntegerField(default=0)),
                ("credit_needed_micro_usd", models.PositiveBigIntegerField(default=0)),
                ("waited_for_credit", models.BooleanField(default=False)),
                ("total_requests", models.PositiveIntegerField(default=0)),
                ("answered_requests", models.PositiveIntegerField(default=0)),
                ("failed_requests", models.PositiveIntegerField(default=0)),
                ("errors_by_code", models.JSONField(default=dict)),
                ("input_tokens", models.PositiveBigIntegerField(default=0)),
                ("output_tokens", models.PositiveBigIntegerField(default=0)),
                ("cached_tokens", models.PositiveBigIntegerField(default=0)),
                ("reasoning_tokens", models.PositiveBigIntegerField(default=0)),
                ("open_input_tokens", models.PositiveBigIntegerField(default=0)),
                ("open_output_limit", models.PositiveBigIntegerField(default=0)),
                ("output_squares", models.FloatField(default=0)),
                ("longest_output", models.PositiveIntegerField(default=0)),
                ("answered_limit", models.PositiveBigIntegerField(default=0)),
                ("highest_limit", models.PositiveIntegerField(default=0)),
                ("forces_lengths", models.BooleanField(default=False)),
                ("lengths", models.JSONField(default=dict)),
                (
                    "api_key",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="billing.apikey",
                    ),
                ),
                (
                    "hold",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="billing.hold",
                    ),
                ),
                (
                    "retry_of",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="retries",
                        to="scheduling.job",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="jobs",
                        to="billing.tenant",
                    ),
                ),
                (
                    "revision",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="jobs",
                        to="scheduling.modelrevision",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Lease",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("generation", models.PositiveIntegerField()),
                ("priority", models.PositiveSmallIntegerField()),
                ("started", models.BooleanField(default=False)),
                ("last_prefix", models.BinaryField(default=b"")),
                ("created_at", models.DateTimeField()),
                ("expires_at", models.DateTimeField()),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="leases",
                        to="scheduling.job",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="TokenizerFiles",
            fields=[
                (
                    "revision",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="scheduling.modelrevision",
                    ),
                ),
                ("definition", models.TextField()),
                ("chat_templates", models.JSONField()),
                ("special_tokens", models.JSONField()),
            ],
        ),
        migrations.CreateModel(
            name="PromiseShare",
            fields=[
                (
                    "served_model",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="scheduling.servedmodel",
                    ),
                ),
                ("owed_seconds", models.FloatField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Recommendation",
            fields=[
                (
                    "served_model",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="scheduling.servedmodel",
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[("add", "add"), ("keep", "keep"), ("release", "release")],
                        max_length=10,
                    ),
                ),
                ("count", models.PositiveIntegerField()),
                ("reason", models.TextField()),
                ("too_late", models.BooleanField()),
                ("offer_id", models.CharField(blank=True, max_length=300)),
                ("workers", models.PositiveIntegerField()),
                ("startup_seconds", models.FloatField()),
                ("startups_measured", models.PositiveIntegerField()),
                ("made_at", models.DateTimeField()),
            ],
        ),
        migrations.AddField(
            model_name="modelrevision",
            name="served_model",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="revisions",
                to="scheduling.servedmodel",
            ),
        ),
        migrations.CreateModel(
            name="Host",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=63, unique=True)),
                ("password_digest", models.CharField(max_length=64)),
                ("max_slots", models.PositiveIntegerField()),
                ("issued_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "served_model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="hosts",
                        to="scheduling.servedmodel",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Request",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("line", models.PositiveIntegerField()),
                ("custom_id", models.TextField()),
                ("body", models.TextField()),
                ("input_tokens", models.PositiveIntegerField()),
                ("output_limit", models.PositiveIntegerField()),
                ("rank", models.IntegerField(db_default=0)),
                ("prefix", models.BinaryField()),
                ("epoch", models.PositiveIntegerField(db_default=0)),
                ("crowd_limit", models.PositiveIntegerField(null=True)),
                ("losses_alone", models.PositiveSmallIntegerField(db_default=0)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="requests",
                        to="scheduling.job",
                    ),
                ),
                (
                    "lease",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="requests",
                        to="scheduling.lease",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Share",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("served", models.FloatField(default=0)),
                (
                    "served_model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="scheduling.servedmodel",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="billing.tenant",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="SpeedFit",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("engine", models.CharField(max_length=200)),
                ("hardware", models.CharField(max_length=200)),
                ("speed", models.JSONField()),
                ("samples", models.PositiveIntegerField()),
                ("busy_seconds", models.FloatField()),
                ("input_tokens", models.PositiveBigIntegerField(default=0)),
                ("output_tokens", models.PositiveBigIntegerField()),
                ("newest_sample_at", models.DateTimeField()),
                (
                    "revision",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="scheduling.modelrevision",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="StoredFile",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "public_id",
                    models.CharField(
                        default=scheduling.models.files.new_file_id, max_length=40, unique=True
                    ),
                ),
                (
                    "purpose",
                    models.CharField(
                        choices=[("batch", "Batch"), ("batch_output", "Batch Output")],
                        max_length=20,
                    ),
                ),
                ("filename", models.CharField(max_length=255)),
                ("size_bytes", models.PositiveBigIntegerField()),
                ("storage_name", models.CharField(blank=True, max_length=255)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("expires_at", models.DateTimeField(null=True)),
                ("deleted_at", models.DateTimeField(null=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="files",
                        to="billing.tenant",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="error_file",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="scheduling.storedfile",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="input_file",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="jobs",
                to="scheduling.storedfile",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="output_file",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="scheduling.storedfile",
            ),
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=63)),
                (
                    "paused",
                    models.BooleanField(
                        default=False, help_text="A paused worker gets no new leases."
                    ),
                ),
                (
                    "hourly_cost_micro_usd",
                    models.PositiveBigIntegerField(
                        blank=True,
                        help_text="In USD. Empty for its served model's.",
                        null=True,
                        verbose_name="hourly cost",
                    ),
                ),
                ("generation", models.PositiveIntegerField(default=0)),
                ("boot_id", models.CharField(blank=True, max_length=200)),
                ("sequence", models.PositiveBigIntegerField(default=0)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("loading", "loading"),
                            ("ready", "ready"),
                            ("draining", "draining"),
                            ("stopped", "stopped"),
                            ("crashed", "crashed"),
                        ],
                        default="stopped",
                        max_length=20,
                    ),
                ),
                ("engine", models.CharField(blank=True, max_length=200)),
                ("hardware", models.CharField(blank=True, max_length=200)),
                ("configured_slots", models.PositiveIntegerField(default=0)),
                (
                    "slots",
                    models.PositiveIntegerField(
                        default=0, help_text="In force. At 0 it gets no leases."
                    ),
                ),
                ("reach", models.PositiveIntegerField(default=0)),
                (
                    "reported_slots",
                    models.PositiveIntegerField(default=0, help_text="In its last heartbeat."),
                ),
                (
                    "slot_policy",
                    models.CharField(
                        choices=[
                            ("configured", "Configured"),
                            ("fixed", "Fixed"),
                            ("adaptive", "Adaptive"),
                        ],
                        default="configured",
                        max_length=20,
                    ),
                ),
                ("slot_state", models.JSONField(null=True)),
                ("telemetry", models.JSONField(default=dict)),
                ("measured_at", models.DateTimeField(null=True)),
                ("window", models.PositiveBigIntegerField(default=0)),
                ("sampled_counters", models.JSONField(default=dict)),
                ("started_at", models.DateTimeField(null=True)),
                ("last_seen_at", models.DateTimeField(null=True)),
                (
                    "revision",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="workers",
                        to="scheduling.modelrevision",
                    ),
                ),
                (
                    "served_model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="workers",
                        to="scheduling.servedmodel",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RequestTrace",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("line", models.PositiveIntegerField()),
                ("generation", models.PositiveIntegerField()),
                ("status_code", models.PositiveSmallIntegerField()),
                ("input_tokens", models.PositiveIntegerField()),
                ("output_tokens", models.PositiveIntegerField()),
                ("leased_at", models.DateTimeField()),
                ("settled_at", models.DateTimeField(db_index=True)),
                ("taken", models.FloatField(null=True)),
                ("started", models.FloatField(null=True)),
                ("finished", models.FloatField(null=True)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="traces",
                        to="scheduling.job",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="traces",
                        to="scheduling.worker",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="lease",
            name="worker",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="leases",
                to="scheduling.worker",
            ),
        ),
        migrations.CreateModel(
            name="WorkerSample",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("generation", models.PositiveIntegerField()),
                ("window", models.PositiveBigIntegerField()),
                ("engine", models.CharField(max_length=200)),
                ("hardware", models.CharField(max_length=200)),
                ("slots", models.PositiveIntegerField()),
                ("ended_at", models.DateTimeField()),
                ("seconds", models.FloatField()),
                ("busy_seconds", models.FloatField(null=True)),
                ("overlap_seconds", models.FloatField(null=True)),
                ("request_seconds", models.FloatField(null=True)),
                ("steps", models.FloatField(null=True)),
                ("input_tokens", models.PositiveBigIntegerField(null=True)),
                ("cached_tokens", models.PositiveBigIntegerField(null=True)),
                ("output_tokens", models.PositiveBigIntegerField(null=True)),
                ("preemptions", models.PositiveBigIntegerField(null=True)),
                ("in_flight", models.PositiveIntegerField(null=True)),
                ("running", models.PositiveIntegerField(null=True)),
                ("waiting", models.PositiveIntegerField(null=True)),
                ("kv_usage", models.FloatField(null=True, verbose_name="KV usage")),
                ("gpu_utilization", models.FloatField(null=True, verbose_name="GPU utilisation")),
                (
                    "gpu_memory_used_bytes",
                    models.PositiveBigIntegerField(null=True, verbose_name="GPU memory used"),
                ),
                (
                    "gpu_memory_total_bytes",
                    models.PositiveBigIntegerField(null=True, verbose_name="GPU memory"),
                ),
                ("gpu_power_watts", models.FloatField(null=True, verbose_name="GPU watts")),
                (
                    "revision",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="samples",
                        to="scheduling.modelrevision",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="samples",
                        to="scheduling.worker",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="WorkerStart",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("boot_id", models.CharField(max_length=200)),
                ("generation", models.PositiveIntegerField()),
                ("engine", models.CharField(blank=True, max_length=200)),
                ("started_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ready_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "worker",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="starts",
                        to="scheduling.worker",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=40)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="scheduling.job",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("job", "kind"), name="one_event_a_kind")
                ],
            },
        ),
        migrations.CreateModel(
            name="DailyUsage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("day", models.DateField(db_index=True)),
                ("requests", models.PositiveIntegerField()),
                ("input_tokens", models.PositiveBigIntegerField()),
                ("output_tokens", models.PositiveBigIntegerField()),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="scheduling.job",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("job", "day"), name="one_usage_a_day")
                ],
            },
        ),
        migrations.CreateModel(
            name="Outcome",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("line", models.PositiveIntegerField()),
                ("custom_id", models.TextField()),
                ("status_code", models.PositiveSmallIntegerField(null=True)),
                ("error_code", models.CharField(blank=True, max_length=64)),
                ("body", models.TextField()),
                ("input_tokens", models.PositiveIntegerField(db_default=0)),
                ("output_tokens", models.PositiveIntegerField(db_default=0)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="outcomes",
                        to="scheduling.job",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["job", "id"], name="outcomes_in_order")],
                "constraints": [
                    models.UniqueConstraint(fields=("job", "line"), name="one_outcome_a_line")
                ],
            },
        ),
        migrations.CreateModel(
            name="Prediction",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("is_first", models.BooleanField()),
                ("made_at", models.DateTimeField()),
                ("finish_at", models.DateTimeField()),
                ("finish_by", models.DateTimeField()),
                ("exposure", models.FloatField(default=0)),
                ("joined", models.BooleanField(default=False)),
                ("calibrated", models.BooleanField()),
                ("source", models.TextField()),
                ("provenance", models.JSONField()),
                ("basis", models.CharField(blank=True, max_length=64)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="predictions",
                        to="scheduling.job",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("is_first", True)),
                        fields=["basis", "id"],
                        name="first_predictions",
                    )
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("job", "is_first"), name="first_and_latest")
                ],
            },
        ),
        migrations.AddConstraint(
            model_name="modelrevision",
            constraint=models.UniqueConstraint(
                condition=models.Q(("is_current", True)),
                fields=("served_model",),
                name="one_current_revision",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                fields=["job", "lease", "crowd_limit", "rank", "prefix", "line"],
                name="requests_in_order",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("crowd_limit__isnull", False), ("lease", None)),
                fields=["job", "crowd_limit"],
                name="queued_suspects",
            ),
        ),
        migrations.AddConstraint(
            model_name="share",
            constraint=models.UniqueConstraint(fields=("served_model", "tenant"), name="one_share"),
        ),
        migrations.AddConstraint(
            model_name="speedfit",
            constraint=models.UniqueConstraint(
                fields=("revision", "engine", "hardware"), name="one_fit"
            ),
        ),
        migrations.AddIndex(
            model_name="storedfile",
            index=models.Index(
                condition=models.Q(("storage_name", ""), _negated=True),
                fields=["deleted_at", "expires_at"],
                name="files_with_bytes",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["status", "tenant"], name="jobs_by_status"),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key", ""), _negated=True),
                fields=("tenant", "idempotency_key"),
                name="one_job_an_idempotency_key",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    (
                        "total_requests__gte",
                        django.db.models.expressions.CombinedExpression(
                            models.F("answered_requests"), "+", models.F("failed_requests")
                        ),
                    )
                ),
                name="no_more_outcomes_than_requests",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("status", "in_progress"), _negated=True),
                    models.Q(("hold__isnull", False), ("revision__isnull", False)),
                    _connector="OR",
                ),
                name="running_job_is_admitted",
            ),
        ),
        migrations.AddConstraint(
            model_name="worker",
            constraint=models.UniqueConstraint(
                fields=("served_model", "name"), name="one_worker_a_name"
            ),
        ),
        migrations.AddIndex(
            model_name="workersample",
            index=models.Index(fields=["worker", "ended_at"], name="samples_of_a_worker"),
        ),
        migrations.AddIndex(
            model_name="workersample",
            index=models.Index(fields=["revision", "ended_at"], name="samples_of_a_revision"),
        ),
        migrations.AddConstraint(
            model_name="workerstart",
            constraint=models.UniqueConstraint(
                fields=("worker", "boot_id"), name="one_start_a_boot"
            ),
        ),
    ]
