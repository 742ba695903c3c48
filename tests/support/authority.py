"""A time-stamp authority on loopback: `openssl ts` behind an HTTP server."""

import http.server
import subprocess
import threading

from .needs import need_programs

CONFIG = """
[tsa]
default_tsa = ours
[ours]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
"""
SETUP = """
new="openssl req -x509 -config tsa.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
$new -keyout root.key -out root.pem -subj /CN=root -addext basicConstraints=critical,CA:true
$new -keyout other.key -out other.pem -subj /CN=other -addext basicConstraints=critical,CA:true
$new -keyout tsa.key -out tsa.pem -subj /CN=tsa -CA root.pem -CAkey root.key \
    -addext extendedKeyUsage=critical,timeStamping
echo 01 > serial
"""


class Authority:
    def __init__(self, folder):
        need_programs("openssl")
        self.folder, self.root, self.other_root = folder, folder / "root.pem", folder / "other.pem"
        self.requests = []
        self.answers = {}  # By path, instead of a stamp.
        (folder / "tsa.cnf").write_text(CONFIG + "[req]\ndistinguished_name = dn\n[dn]\n")
        subprocess.run(["sh", "-ec", SETUP], cwd=folder, check=True, capture_output=True)
        authority = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                query = self.rfile.read(int(self.headers["Content-Length"]))
                authority.requests.append(query)
                status, body = authority.answers.get(self.path) or (200, authority.reply(query))
                self.send_response(status)
                self.send_header("Location", authority.url)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def reply(self, query):
        command = ["openssl", "ts", "-reply", "-config", "tsa.cnf", "-queryfile", "/dev/stdin"]
        return subprocess.run(command, cwd=self.folder, input=query, check=True, capture_output=True).stdout

    def close(self):
        self._server.shutdown()
        self._server.server_close()
