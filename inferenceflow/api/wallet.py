from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import Wallet
from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant


class WalletSerializer(serializers.Serializer[Wallet]):
    object = Constant("wallet")
    available_micro_usd = serializers.IntegerField()
    held_micro_usd = serializers.IntegerField()
    debt_micro_usd = serializers.IntegerField()


class WalletView(TenantView):
    def get(self, request: Request) -> Response:
        return Response(WalletSerializer(self.tenant.wallet).data)
