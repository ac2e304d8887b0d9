"""Key records as the items of a DynamoDB table, whose partition key is named `key`."""

from contextlib import suppress
from typing import Any

from boto3.dynamodb.types import TypeDeserializer, TypeSerializer

from kfm_dagster.provenance.records import Record
from kfm_dagster.store.aws import default_client


class DynamoTable:
    def __init__(self, table: str, client: Any) -> None:
        self._table, self._client = table, client or default_client("dynamodb")

    def add(self, key: str, record: Record) -> None:
        with suppress(self._client.exceptions.ConditionalCheckFailedException):
            self._client.put_item(
                TableName=self._table,
                Item=TypeSerializer().serialize({"key": key, **record})["M"],
                ConditionExpression="attribute_not_exists(#key)",
                ExpressionAttributeNames={"#key": "key"},
            )

    def get(self, key: str) -> Record | None:
        answer = self._client.get_item(TableName=self._table, Key={"key": {"S": key}}, ConsistentRead=True)
        if "Item" not in answer:
            return None
        item = TypeDeserializer().deserialize({"M": answer["Item"]})
        return {name: value for name, value in item.items() if name != "key"}
