"""The least that a webhook receiver does: verify, then answer 2xx.

python examples/receiver.py PORT SECRET
"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

port, secret = sys.argv[1:]


class Requests(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            Webhook(secret).verify(body, dict(self.headers), json_parse=False)
        except WebhookVerificationError:
            self.send_response(401)
        else:
            print("verified", self.headers["webhook-id"], body, flush=True)
            self.send_response(204)
        self.end_headers()


HTTPServer(("127.0.0.1", int(port)), Requests).serve_forever()
