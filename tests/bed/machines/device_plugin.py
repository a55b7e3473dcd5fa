"""A device plugin that offers a kubelet GPUs which are only names.

Its few messages have only strings and other messages as fields, so they are encoded here. The field numbers
are those of the kubelet's `deviceplugin/v1beta1` API.
"""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.bed.machines.layout import GPUS_PER_NODE

_SOCKET = "gpus.sock"


def serve(node):
    """Never returns. A kubelet deletes the plugins' sockets when it starts, and expects them to come back."""
    folder = node.folder / "lib/kubelet/device-plugins"
    while True:
        time.sleep(0.5)
        if not (folder / "kubelet.sock").exists():
            continue
        server = grpc.server(ThreadPoolExecutor(), [_service(node)])
        server.add_insecure_port(f"unix:{folder / _SOCKET}")
        server.start()
        with contextlib.suppress(grpc.RpcError):
            _register(folder)
            while (folder / _SOCKET).exists():
                time.sleep(0.5)
        server.stop(None).wait()


def _register(folder):
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix:{folder / 'kubelet.sock'}", options) as channel:
        request = _encode(b"v1beta1", _SOCKET.encode(), b"nvidia.com/gpu")
        channel.unary_unary("/v1beta1.Registration/Register")(request, timeout=60)


def _service(node):
    def list_and_watch(_, call):
        ended = threading.Event()
        call.add_callback(ended.set)
        names = (f"GPU-{node.name}-{index}".encode() for index in range(GPUS_PER_NODE))
        yield b"".join(_encode(_encode(name, b"Healthy")) for name in names)
        ended.wait()

    def allocate(request, _):
        given = (b",".join(_decode(container)) for container in _decode(request))
        return b"".join(_encode(_encode(_encode(b"NVIDIA_VISIBLE_DEVICES", names))) for names in given)

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)


def _encode(*fields):
    """Returns a message whose fields are numbered from 1. Each must be under 128 bytes."""
    assert all(len(field) < 128 for field in fields)
    return b"".join(bytes((number << 3 | 2, len(field))) + field for number, field in enumerate(fields, 1))


def _decode(message):
    while message:
        end = 2 + message[1]
        yield message[2:end]
        message = message[end:]
