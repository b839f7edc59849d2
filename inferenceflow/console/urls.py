from django.urls import path

from inferenceflow.console.views import batches, images, keys, new_batch, sign_in, wallet

app_name = "console"
urlpatterns = [
    path("", batches.batches, name="batches"),
    path("batches/new", new_batch.upload_page, name="upload"),
    path("uploads/<str:upload_id>", new_batch.prompt_page, name="prompt"),
    path("drafts/<str:draft_id>", new_batch.deadline_page, name="deadline"),
    path("batches/<str:batch_id>", batches.batch, name="batch"),
    path("batches/<str:batch_id>/cancel", batches.cancel, name="cancel"),
    path("batches/<str:batch_id>/retry", batches.retry, name="retry"),
    path("batches/<str:batch_id>/table", batches.rewrite_table, name="rewrite-table"),
    path("batches/<str:batch_id>/lines/<int:line>/images/<int:index>", images.image, name="image"),
    path("downloads/<str:file_id>", batches.download, name="download"),
    path("account/", wallet.wallet, name="wallet"),
    path("account/top-up", wallet.top_up, name="top-up"),
    path("account/keys", keys.keys, name="keys"),
    path("account/keys/<int:key_id>/revoke", keys.revoke, name="revoke"),
    path("account/sign-out", sign_in.sign_out, name="sign-out"),
    path("sign-in", sign_in.sign_in, name="sign-in"),
]
