"""A small Firestore in memory, over gRPC on loopback. Requests and replies are Google's own message types."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.cloud.firestore_v1 import types


class StandIn:
    def __init__(self):
        self.documents, self.lock = {}, threading.Lock()
        # The statuses with which the next commits are refused.
        self.refusals = []

    def commit(self, request, context):
        if self.refusals:
            context.abort(self.refusals.pop(0), "Refused by the test.")
        (write,) = request.writes
        must_be_new = "exists" in write.current_document and not write.current_document.exists
        with self.lock:
            if must_be_new and write.update.name in self.documents:
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "The document exists.")
            self.documents[write.update.name] = write.update
        return types.CommitResponse(write_results=[types.WriteResult()])

    def batch_get(self, request, context):
        for name in request.documents:
            found = {"found": self.documents[name]} if name in self.documents else {"missing": name}
            yield types.BatchGetDocumentsResponse(**found)


@contextmanager
def firestore():
    """Yield the stand-in, whose `address` is for FIRESTORE_EMULATOR_HOST."""
    stand_in = StandIn()
    methods = {
        "Commit": grpc.unary_unary_rpc_method_handler(
            stand_in.commit, types.CommitRequest.deserialize, types.CommitResponse.serialize
        ),
        "BatchGetDocuments": grpc.unary_stream_rpc_method_handler(
            stand_in.batch_get,
            types.BatchGetDocumentsRequest.deserialize,
            types.BatchGetDocumentsResponse.serialize,
        ),
    }
    service = grpc.method_handlers_generic_handler("google.firestore.v1.Firestore", methods)
    server = grpc.server(ThreadPoolExecutor(4), handlers=[service])
    stand_in.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield stand_in
    finally:
        server.stop(None).wait()
