from django.urls import path

from inferenceflow.api import batches, files, served_models, wallet

app_name = "api"
urlpatterns = [
    path("files", files.FilesView.as_view(), name="files"),
    path("files/<str:file_id>", files.FileView.as_view(), name="file"),
    path("files/<str:file_id>/content", files.FileContentView.as_view(), name="file-content"),
    path("batches", batches.BatchesView.as_view(), name="batches"),
    path("batches/<str:batch_id>", batches.BatchView.as_view(), name="batch"),
    path("batches/<str:batch_id>/cancel", batches.BatchCancelView.as_view(), name="batch-cancel"),
    path("models", served_models.ModelsView.as_view(), name="models"),
    path("models/<path:model_id>", served_models.ModelView.as_view(), name="model"),
    path("wallet", wallet.WalletView.as_view(), name="wallet"),
]
