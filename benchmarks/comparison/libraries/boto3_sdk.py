"""AWS's SDK, which has no async client."""

import boto3

from .base import EventStreamAdapter


class Boto3Adapter(EventStreamAdapter):
    def create_client(self, url, is_async):
        return boto3.client("bedrock-runtime", endpoint_url=url)

    def open_stream(self, messages, tools):
        options = {"toolConfig": {"tools": tools}} if tools else {}
        return self.client.converse_stream(modelId=self.model, messages=messages, **options)["stream"]

    def get_delta_text(self, event):
        return event["contentBlockDelta"]["delta"]["text"] if "contentBlockDelta" in event else None
