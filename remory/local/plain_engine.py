"""The engine and the embedder behind Triton's gRPC call, for machines where Triton cannot run."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from tritonclient import utils
from tritonclient.grpc import MAX_GRPC_MESSAGE_SIZE, service_pb2, service_pb2_grpc

from remory.engine.embedder import Embedder, failure_of
from remory.engine.protocol import EMBEDDER_NAME, GRPC_CODES
from remory.engine.service import CallFailedError, Engine
from remory.settings import ModelSettings, load
from remory.tensors import Array


class _Servicer(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._embedder = Embedder()

    def ModelInfer(self, request: Any, context: grpc.ServicerContext) -> Any:
        raw_inputs = zip(request.inputs, request.raw_input_contents, strict=True)
        inputs = {tensor.name: _to_array(tensor.datatype, data) for tensor, data in raw_inputs}
        try:
            if request.model_name == EMBEDDER_NAME:
                outputs = self._embed(inputs)
            else:
                outputs = self._engine.serve(inputs, lambda: not context.is_active())
        except CallFailedError as error:
            context.abort(grpc.StatusCode[GRPC_CODES[error.code]], str(error))
        response = service_pb2.ModelInferResponse(model_name=request.model_name)
        for name, array in outputs.items():
            response.outputs.add(
                name=name, datatype=utils.np_to_triton_dtype(array.dtype), shape=array.shape
            )
            if array.dtype == object:
                response.raw_output_contents.append(utils.serialize_byte_tensor(array).item())
            else:
                response.raw_output_contents.append(array.tobytes())
        return response

    def _embed(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            return self._embedder.serve(inputs)
        except Exception as error:
            raise CallFailedError(*failure_of(error)) from error


def _to_array(datatype: str, data: bytes) -> Array:
    if datatype == "BYTES":
        return np.asarray(utils.deserialize_bytes_tensor(data))
    return np.frombuffer(data, dtype=utils.triton_to_np_dtype(datatype))


def serve(address: str) -> None:
    options = [("grpc.max_receive_message_length", MAX_GRPC_MESSAGE_SIZE), ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(max_workers=16), options=options)
    servicer = _Servicer(Engine(load(ModelSettings)))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    serve(sys.argv[1])
