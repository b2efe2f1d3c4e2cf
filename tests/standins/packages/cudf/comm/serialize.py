"""Dask imports this when it first sends or spills a frame."""

import pickle

from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from cudf.core.frame import Frame

for serialize, deserialize in (
    (dask_serialize, dask_deserialize),
    (cuda_serialize, cuda_deserialize),
):
    serialize.register(Frame, lambda frame: ({}, [pickle.dumps(frame)]))
    deserialize.register(Frame, lambda header, buffers: pickle.loads(buffers[0]))
