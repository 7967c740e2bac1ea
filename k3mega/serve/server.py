"""Runs uvicorn on a thread of its own, beside the engine."""

import socket
import sys
import threading
from collections.abc import Callable
from ipaddress import ip_address

import uvicorn

from k3mega.inference.engine import Engine
from k3mega.serve.app import Service, make_app
from k3mega.serve.codec import Codec
from k3mega.serve.monitoring import access_log
from k3mega.serve.worker import Worker
from k3mega.utils.console import say
from k3mega.utils.errors import UserError

_CLOSING_SECONDS = 5
# The engine gives up the GIL in each of a pass's thousands of operations. With Python's default of 5 ms to get it back,
# a thread that renders a long prompt or formats a large response would all but stop the engine.
_GIL_SWITCH_SECONDS = 1e-4


def listen(host: str, port: int) -> socket.socket:
    """Opens the server's socket."""
    try:
        listening = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(f"The server cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
    # Each connection inherits this. Without it, a body waits 40 ms for the client to acknowledge the headers.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def serve(
    listening: socket.socket, service: Service, engine: Engine, codec: Codec, should_stop: Callable[[], bool]
) -> None:
    """Answers requests until `should_stop()`. The calling thread steps the engine."""
    worker = Worker(engine)
    host, port = listening.getsockname()[:2]
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    app = make_app(service, worker, codec)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_CLOSING_SECONDS))
    thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
    with access_log():
        thread.start()
        if not (service.api_key or ip_address(host).is_loopback):
            say("Warning: Whoever can reach this machine can use the server. Set K3MEGA_API_KEY.")
        say(f"Serving {service.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        try:
            worker.run(lambda: should_stop() or not thread.is_alive())
        finally:
            server.should_exit = True
            thread.join()
