"""The stand-in kubelet's `exec`, in as much of SPDY as the API server speaks to it.

Streams are told apart by the order in which Kubernetes' client opens them, so no header is decoded.
"""

import contextlib
import fcntl
import json
import os
import struct
import subprocess
import termios
import threading
import zlib

_SYN_STREAM, _SYN_REPLY, _PING, _FIN = 1, 2, 6, 1
_CONTROL = 0x8003 << 16
_OPTIONAL = {"stdin": "input", "stdout": "output", "stderr": "error", "resize": "tty"}


class Exec:
    """As a real runtime does, it leaves the command running when the connection closes."""

    def __init__(self, handler, query, variables):
        self._handler, self._query, self._variables = handler, query, variables
        self._names = ["status", *(name for name, key in _OPTIONAL.items() if query.get(key) == ["1"])]
        self._streams, self._sending, self._headers = {}, threading.Lock(), zlib.compressobj()

    def serve(self):
        self._handler.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
            b"X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n"
        )
        while len(head := self._handler.rfile.read(8)) == 8:
            kind, size = struct.unpack(">II", head)
            body = self._handler.rfile.read(size & 0xFFFFFF)
            if kind == _CONTROL | _SYN_STREAM:
                self._streams[self._names[len(self._streams)]] = int.from_bytes(body[:4])
                empty = self._headers.compress(bytes(4)) + self._headers.flush(zlib.Z_SYNC_FLUSH)
                self._send(_CONTROL | _SYN_REPLY, body[:4] + empty)
                if len(self._streams) == len(self._names):
                    self._start()
            elif kind == _CONTROL | _PING:
                self._send(kind, body)
            elif kind == self._streams.get("stdin"):
                self._write(body, is_last=size >> 24 & _FIN)
            elif kind == self._streams.get("resize") and body:
                wanted = json.loads(body)
                termios.tcsetwinsize(self._input, (wanted["Height"], wanted["Width"]))

    def _start(self):
        if "resize" in self._streams:
            master, slave = os.openpty()
            ends = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
            ends["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        else:
            ends = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            ends |= {name: subprocess.PIPE for name in ends if name in self._streams}
        process = subprocess.Popen(
            self._query["command"], env=self._variables, start_new_session=True, bufsize=0, **ends
        )
        self._input, outputs = process.stdin, {"stdout": process.stdout, "stderr": process.stderr}
        if "resize" in self._streams:
            os.close(slave)
            self._input, outputs = os.fdopen(os.dup(master), "wb", 0), {"stdout": os.fdopen(master, "rb", 0)}
        threading.Thread(target=self._see_out, args=(process, outputs), daemon=True).start()

    def _write(self, data, is_last):
        with contextlib.suppress(OSError, ValueError):
            self._input.write(data)
            if is_last:
                self._input.close()

    def _see_out(self, process, outputs):
        copies = [
            threading.Thread(target=self._copy, args=each, daemon=True) for each in outputs.items() if each[1]
        ]
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.join()
        code = process.wait()
        if self._input:
            self._write(b"", is_last=True)
        causes = [{"reason": "ExitCode", "message": str(code if code >= 0 else 128 - code)}]
        failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
        self._send(self._streams["status"], json.dumps(failure if code else {"status": "Success"}).encode())
        self._send(self._streams["status"], b"", _FIN)

    def _copy(self, name, pipe):
        with pipe, contextlib.suppress(OSError):
            while data := pipe.read(32768):
                self._send(self._streams[name], data)
        self._send(self._streams[name], b"", _FIN)

    def _send(self, kind, body, flags=0):
        with self._sending, contextlib.suppress(OSError, ValueError):
            self._handler.wfile.write(struct.pack(">II", kind, flags << 24 | len(body)) + body)
