"""Key records as the documents of a Firestore collection, each named by its key."""

from typing import Any

from kfm_dagster.model.errors import SinkNotReady, TransientError
from kfm_dagster.model.extras import require
from kfm_dagster.provenance.records import Record

# The dispatcher retries.
_ONCE = {"retry": None, "timeout": 20}


class FirestoreTable:
    def __init__(self, project: str, collection: str, client: Any) -> None:
        firestore = require("google.cloud.firestore", "firestore")
        self._errors = require("google.api_core.exceptions", "firestore")
        self._collection = (client or firestore.Client(project=project)).collection(collection)

    def add(self, key: str, record: Record) -> None:
        try:
            self._collection.document(key).create(record, **_ONCE)
        except self._errors.AlreadyExists:
            pass
        except self._errors.Aborted:
            raise TransientError("Another writer was at the same document in Firestore.") from None
        except self._errors.ServiceUnavailable:
            # gRPC has this one code for a service that is down and for one that it cannot reach.
            raise SinkNotReady("Firestore is not available. Delivery goes on when it is.") from None

    def get(self, key: str) -> Record | None:
        record: Record | None = self._collection.document(key).get(**_ONCE).to_dict()
        return record
