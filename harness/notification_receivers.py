"""An SMTP server and a webhook on loopback, which keep what they receive."""

import asyncio
import email
import email.policy
import json
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from types import SimpleNamespace

from aiosmtpd.smtp import SMTP

TOKEN = "s3cr3tT0ken"
"""A part of each receiver's URL, which no output may contain."""


@contextmanager
def run_webhook():
    """Yield a webhook whose `messages` are the accepted JSON bodies, each with its `received_s`.

    It answers with `status_code`, and only while `response_gate` is set.
    """
    webhook = SimpleNamespace(messages=[], requests=[], status_code=200, response_gate=Event())
    webhook.accepts_attachments = True
    webhook.response_gate.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message["received_s"] = time.monotonic()
            is_too_large = message.get("attachments") and not webhook.accepts_attachments
            status_code = 413 if is_too_large else webhook.status_code
            webhook.requests.append(message)
            webhook.response_gate.wait()
            if status_code == 200:
                webhook.messages.append(message)
            self.send_response(status_code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # A test may kill the client before the response.
        server.handle_error = lambda *_: None
        webhook.port = server.server_port
        webhook.url = f"json://127.0.0.1:{webhook.port}/hooks/{TOKEN}"
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield webhook
        finally:
            webhook.response_gate.set()
            server.shutdown()


@contextmanager
def run_smtp_server():
    """Yield a server whose `messages` are the received `EmailMessage`s.

    It rejects the recipient `unknown`.
    """
    smtp = SimpleNamespace(messages=[])

    class Handler:
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address.startswith("unknown@"):
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            message = email.message_from_bytes(envelope.content, policy=email.policy.default)
            smtp.messages.append(message)
            return "250 OK"

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(
        loop.create_server(lambda: SMTP(Handler(), hostname="localhost", loop=loop), "127.0.0.1", 0)
    )
    port = server.sockets[0].getsockname()[1]
    smtp.url = f"mailto://127.0.0.1:{port}?from=pdwatch@example.com&to=operator@example.com"
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield smtp
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()
