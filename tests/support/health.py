"""Readings as the exporters spell them, and an exporter on loopback whose text a test chooses."""

import http.server
import threading

from spanloom_schemas.spec.hardware import Inventory, Nic, NodeGroup, Profile, Wiring

DBE, SBE = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL"
XID, CLOCKS, TEMP = "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_CLOCKS_EVENT_REASONS", "DCGM_FI_DEV_GPU_TEMP"
WELL = {DBE: 0, SBE: 0, CLOCKS: 1, TEMP: 55}

# GPUs 0 and 1 depend on one NIC, and GPUs 2 and 3 have two.
NICS = (Nic("mlx5_0", (0, 1)), Nic("mlx5_1", (2, 3)), Nic("mlx5_2", (2, 3)))


def inventory(nodes, gpus=4):
    profile = Profile(Wiring(gpus, nics=NICS), "nvidia", "H100")
    return Inventory((), {"p": profile}, (NodeGroup(tuple(f"n{at}" for at in range(nodes)), "p"),))


def dcgm(node, unwell=None, gpus=4):
    """`unwell` gives, by GPU, the fields that differ from a healthy one's."""
    return "".join(
        f'{name}{{gpu="{gpu}",pci_bus_id="00000000:{gpu + 0xA0:02X}:00.0",Hostname="{node}"}} {value}\n'
        for gpu in range(gpus)
        for name, value in (WELL | (unwell or {}).get(gpu, {})).items()
    )


def listing(node, cards, unwell=None):
    """These cards as dcgm-exporter lists them: numbered from 0 in this order, each with its own UUID."""
    return "".join(
        f'{name}{{gpu="{gpu}",UUID="GPU-{card}",Hostname="{node}"}} {value}\n'
        for gpu, card in enumerate(cards)
        for name, value in (WELL | (unwell or {}).get(card, {})).items()
    )


def ports(node, **states):
    return "".join(
        f'node_infiniband_state_id{{device="{nic}",port="1",node="{node}"}} {state}\n'
        for nic, state in states.items()
    )


def xid_line(bus, code, detail="pid=7, name=python"):
    return f"[ 812.3] NVRM: Xid (PCI:0000:{bus}:00): {code}, {detail}\n"


class Exporter:
    """Serves `text`, or whatever `misbehave` writes to the request's handler."""

    def __init__(self, text=""):
        self.text, self.misbehave, self.requests = text, None, []
        exporter = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                exporter.requests.append((self.path, self.headers))
                if misbehave := exporter.misbehave:
                    misbehave(self)
                else:
                    answer(self, exporter.text.encode())

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a client that has had enough hangs up
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def answer(handler, body, status=200, missing_bytes=0):
    handler.send_response(status)
    handler.send_header("Content-Type", "text/plain; version=0.0.4")
    handler.send_header("Content-Length", str(len(body) + missing_bytes))
    handler.end_headers()
    handler.wfile.write(body)
