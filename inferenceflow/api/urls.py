from django.urls import path

from inferenceflow.api import (
    batches,
    files,
    quotes,
    results,
    served_models,
    top_ups,
    uploads,
    usage,
    wallet,
    webhooks,
)
from inferenceflow.api.singles import calls, responses

_UPLOAD = "uploads/<str:upload_id>"
_WEBHOOK = "webhook_endpoints/<str:endpoint_id>"
_RESPONSE = "responses/<str:response_id>"

app_name = "api"
urlpatterns = [
    path("files", files.FilesView.as_view(), name="files"),
    path("files/<str:file_id>", files.FileView.as_view(), name="file"),
    path("files/<str:file_id>/content", files.FileContentView.as_view(), name="file-content"),
    path("uploads", uploads.UploadsView.as_view(), name="uploads"),
    path(f"{_UPLOAD}/parts", uploads.UploadPartsView.as_view(), name="upload-parts"),
    path(f"{_UPLOAD}/complete", uploads.UploadCompleteView.as_view(), name="upload-complete"),
    path(f"{_UPLOAD}/cancel", uploads.UploadCancelView.as_view(), name="upload-cancel"),
    path("batches", batches.BatchesView.as_view(), name="batches"),
    path("batches/<str:batch_id>", batches.BatchView.as_view(), name="batch"),
    path("batches/<str:batch_id>/cancel", batches.BatchCancelView.as_view(), name="batch-cancel"),
    path("batches/<str:batch_id>/results", results.ResultsView.as_view(), name="batch-results"),
    path("batches/<str:batch_id>/retry", batches.BatchRetryView.as_view(), name="batch-retry"),
    path("chat/completions", calls.ChatCompletionsView.as_view(), name="chat-completions"),
    path("completions", calls.CompletionsView.as_view(), name="completions"),
    path("embeddings", calls.EmbeddingsView.as_view(), name="embeddings"),
    path("rerank", calls.RerankView.as_view(), name="rerank"),
    path("score", calls.ScoreView.as_view(), name="score"),
    path("responses", calls.ResponsesView.as_view(), name="responses"),
    path(_RESPONSE, responses.ResponseView.as_view(), name="response"),
    path(f"{_RESPONSE}/cancel", responses.ResponseCancelView.as_view(), name="response-cancel"),
    path("models", served_models.ModelsView.as_view(), name="models"),
    path("models/<path:model_id>", served_models.ModelView.as_view(), name="model"),
    path("quotes", quotes.QuotesView.as_view(), name="quotes"),
    path("wallet", wallet.WalletView.as_view(), name="wallet"),
    path("wallet/ledger", wallet.LedgerView.as_view(), name="ledger"),
    path("wallet/top_ups", top_ups.TopUpsView.as_view(), name="top-ups"),
    path("wallet/top_ups/<str:top_up_id>", top_ups.TopUpView.as_view(), name="top-up"),
    path("usage", usage.UsageView.as_view(), name="usage"),
    path("webhook_event_types", webhooks.EventTypesView.as_view(), name="webhook-event-types"),
    path("webhook_endpoints", webhooks.EndpointsView.as_view(), name="webhooks"),
    path(_WEBHOOK, webhooks.EndpointView.as_view(), name="webhook"),
    path(f"{_WEBHOOK}/rotate_secret", webhooks.RotateSecretView.as_view(), name="webhook-rotate"),
    path(f"{_WEBHOOK}/test", webhooks.SampleView.as_view(), name="webhook-test"),
]
